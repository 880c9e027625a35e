"""Modules, saved under the names they would have without DDP or `torch.compile` around them."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from wdcp.format.tree import Path
from wdcp.training.adapters.torch import four_bit, tensors
from wdcp.training.adapters.wrappers import plain_key, unwrap
from wdcp.training.restore.load_plan import LoadPlan


def _live_state(module: nn.Module) -> Any:
    # `keep_vars` keeps `requires_grad`, which shows frozen weights, and saves detaching each one.
    if type(module).state_dict is nn.Module.state_dict:
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def state_of(module: nn.Module) -> Any:
    module = unwrap(module)
    live = _live_state(module)
    state: Any = OrderedDict((plain_key(key, module), value) for key, value in live.items())
    if metadata := getattr(live, "_metadata", None):
        # A wrapper and its child get the same plain name. The child comes later, and so wins.
        state._metadata = {plain_key(key, module): value for key, value in metadata.items()}
    return state


def plan_load(module: nn.Module, saved: Any, path: Path, plan: LoadPlan) -> None:
    module = unwrap(module)
    live = _live_state(module)
    if not isinstance(saved, Mapping):
        plan.reject(path, f"saved as a {type(saved).__name__}, but is now a module")
        return
    keys = {plain_key(key, module): key for key in live}
    taken = four_bit.plan_load({name: live[key] for name, key in keys.items()}, saved, path, plan)
    keys = {name: key for name, key in keys.items() if name not in taken}
    for name in saved.keys() - keys.keys() - taken:
        plan.reject((*path, name), "saved, but not in the model")
    state: Any = OrderedDict((key, saved.get(name)) for name, key in keys.items())
    for name, key in keys.items():
        if name not in saved:
            plan.reject((*path, name), "in the model, but was not saved")
        elif isinstance(live[key], torch.Tensor) and not _takes_any_shape(module, key, live[key]):
            # torch's own copy fails on expanded views and some dtypes. Given the tensor that it
            # already has, it copies nothing, and still runs the module's hooks.
            tensors.plan_load(live[key], saved[name], (*path, name), plan)
            state[key] = live[key]

    versions = getattr(saved, "_metadata", {})
    state._metadata = {
        key: versions.get(plain_key(key, module), {}) for key in getattr(live, "_metadata", ())
    }
    plan.actions.append(partial(_load, module, state))


def _load(module: nn.Module, state: Any) -> None:
    # A module that was built in inference mode can be written to only in that mode.
    with torch.inference_mode(any(one.is_inference() for one in _initialised(module))):
        module.load_state_dict(state)


def _initialised(module: nn.Module) -> list[torch.Tensor]:
    held = (*module.parameters(), *module.buffers())
    return [one for one in held if not torch.nn.parameter.is_lazy(one)]


def _takes_any_shape(module: nn.Module, key: str, tensor: torch.Tensor) -> bool:
    """Return True for lazy modules and observers, which resize themselves, and for extra state."""
    if key.endswith("_extra_state"):
        return True
    owner: Any = module
    for segment in key.split(".")[:-1]:
        owner = getattr(owner, "_modules", {}).get(segment)
    is_observer = type(owner).__module__.startswith("torch.ao.quantization")
    return is_observer or torch.nn.parameter.is_lazy(tensor)
