"""Loading an optimizer's state with exactly the dtypes and values that were saved."""

import copy
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from wdcp.format.tree import Path
from wdcp.training.adapters.base import SavedObject
from wdcp.training.adapters.torch import tensors
from wdcp.training.restore.load_plan import LoadPlan

# State under these names has its parameter's shape in all of torch's own optimizers.
_PER_ELEMENT = {"exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance"}
_PER_ELEMENT |= {"exp_avg_sq", "exp_inf"}
# Adafactor's state has that shape too, but for one axis.
_AVERAGED_AXIS = {"row_var": -1, "col_var": -2}
_SEQUENCES = (list, tuple, deque)
# `load_state_dict` rebuilds any iterable item by item, which corrupts these or fails on them.
_MANGLED = (str, range, np.ndarray)


def plan_load(optimizer: Optimizer, saved: SavedObject, path: Path, plan: LoadPlan) -> None:
    state, builtin = saved.state, _is_builtin(optimizer)
    compare_kinds(optimizer, saved.kind, path, plan)
    if not has_usual_form(state):
        if builtin:
            plan.reject(path, f"saved as a {saved.kind}, but is now an optimizer")
        plan.hand_over(optimizer, state)
        return
    if not has_same_groups(state, optimizer.param_groups, path, plan):
        return
    weights = {
        key: weight
        for was, group in zip(state["param_groups"], optimizer.param_groups, strict=True)
        for key, weight in zip(was["params"], group["params"], strict=True)
        if key in state["state"]
    }
    for key, weight in weights.items() if builtin else ():
        for name, value in state["state"][key].items():
            if isinstance(value, Tensor) and (shape := _shape_of_state(name, weight)) is not None:
                shapes = f"shape {list(value.shape)}", f"shape {shape}"
                plan.compare((*path, "state", key, name), *shapes)
    # torch moves the moments itself, but not a setting that is a tensor, as a capturable rate is.
    state = {**state, "param_groups": plan.placed(state["param_groups"], optimizer.param_groups)}
    plan.actions.append(partial(_load, optimizer, state, weights))


def compare_kinds(optimizer: Any, saved_kind: str, path: Path, plan: LoadPlan) -> None:
    """Reject the state of another of torch's own optimizers."""
    if _is_builtin(optimizer) and isinstance(getattr(torch.optim, saved_kind, None), type):
        plan.compare(path, saved_kind, type(optimizer).__name__)


def has_usual_form(state: Any) -> bool:
    return isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()


def has_same_groups(state: Any, groups: list[Any], path: Path, plan: LoadPlan) -> bool:
    """Return whether the saved groups have the sizes of these. Reject the state if not."""
    saved, live = (
        f"groups of {[len(group['params']) for group in side]} parameters"
        for side in (state["param_groups"], groups)
    )
    plan.compare(path, saved, live)
    return saved == live


def _is_builtin(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _shape_of_state(name: str, weight: Tensor) -> list[int] | None:
    if torch.nn.parameter.is_lazy(weight) or not (name in _PER_ELEMENT or name in _AVERAGED_AXIS):
        return None
    shape = list(weight.shape)
    if name in _AVERAGED_AXIS and len(shape) > 1:
        shape[_AVERAGED_AXIS[name]] = 1
    return shape


@torch.inference_mode(False)  # Training cannot update state made in inference mode.
def _load(optimizer: Optimizer, state: Any, weights: dict[Any, Tensor]) -> None:
    held = {key: state["state"][key] for key in weights if isinstance(state["state"][key], dict)}
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        state = {**state, "state": {**state["state"], **_without_mangled(held)}}
    optimizer.load_state_dict(state)
    for key, saved in held.items():
        weight = weights[key]
        optimizer.state[weight] = as_saved(optimizer.state[weight], saved, weight)


def as_saved(loaded: Any, saved: Any, weight: Tensor) -> Any:
    """Undo torch's cast of loaded state to the weight's dtype, but keep its choice of device."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        dense = saved.layout is weight.layout is torch.strided
        if dense and saved.shape == weight.shape and not weight.is_contiguous():
            # Fused optimizers assume that the state has the same memory layout as the weight.
            laid_out = torch.empty_like(weight, dtype=saved.dtype, device=loaded.device)
            tensors.copy_in(laid_out, saved)
            return laid_out
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        restored = copy.copy(saved)
        restored.clear()
        for key, value in loaded.items():
            restored[key] = as_saved(value, saved[key], weight) if key in saved else value
        return restored
    if type(saved) in _SEQUENCES and type(loaded) is type(saved) and len(loaded) == len(saved):
        items = [as_saved(*pair, weight) for pair in zip(loaded, saved, strict=True)]
        return deque(items, saved.maxlen) if type(saved) is deque else type(saved)(items)
    return saved if isinstance(saved, _MANGLED) else loaded


def _without_mangled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_mangled(one) for key, one in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)(map(_without_mangled, value))
    return None if isinstance(value, _MANGLED) else value
