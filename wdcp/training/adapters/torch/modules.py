"""Modules, saved under the names they would have without DDP or `torch.compile` around them.

A module is loaded by its own `load_state_dict`, whose hooks may rename and resize what was saved.
So unless the checkpoint plainly fits, the load is first tried and undone, to see whether it works.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from wdcp.format.tree import Path
from wdcp.training.adapters.torch import bitsandbytes, rehearsal, reparametrized, tensors
from wdcp.training.adapters.wrappers import plain_key, unwrap, wrapped_key
from wdcp.training.restore.load_plan import LoadPlan

# A rehearsal copies only tensors of up to this many elements, since it must keep what they held.
_REHEARSED_ELEMENTS = 1 << 12


def _live_state(module: nn.Module) -> Any:
    # `keep_vars` keeps `requires_grad`, which shows frozen weights, and saves detaching each one.
    if type(module).state_dict is nn.Module.state_dict:
        return module.state_dict(keep_vars=True)
    # An override may not take that argument, so its detached tensors are traced to their source.
    state = module.state_dict()
    held = {place: one for one in _tensors_of(module) if (place := tensors.identity(one))}
    traced: Any = OrderedDict(
        (key, held.get(tensors.identity(one), one)) for key, one in state.items()
    )
    traced._metadata = getattr(state, "_metadata", None)
    return traced


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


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
    if not isinstance(saved, Mapping) or not all(isinstance(name, str) for name in saved):
        plan.reject(path, f"saved as a {type(saved).__name__}, but is now a module")
        return
    live, versions = state_of(module), getattr(saved, "_metadata", {})
    taken = bitsandbytes.plan_load(live, saved, path, plan)
    live, saved = _without(live, taken), _without(saved, taken)
    weights = {plain_key(key, module) for key, _ in module.named_parameters(remove_duplicate=False)}
    saved |= {name: plan.placed(saved[name], live.get(name)) for name in saved.keys() - weights}
    load = partial(_load, module, saved, versions)
    if _plainly_fits(module, live, saved):
        _compare(live, saved, path, plan)
    else:
        _rehearse(module, load, saved, taken, path, plan)
    plan.actions.append(partial(load, _copy))


def _without(state: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name not in names}


def _plainly_fits(module: nn.Module, live: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Return whether the module holds only parameters and buffers, and each was saved as it is."""
    held = set(map(id, _tensors_of(module)))
    _compare(live, saved, (), trial := LoadPlan())
    return not trial.problems and held.issuperset(map(id, live.values()))


def _compare(live: dict[str, Any], saved: dict[str, Any], path: Path, plan: LoadPlan) -> None:
    """Reject each name that only one side has, and each tensor that differs."""
    for name, advice in reparametrized.explain(live, saved).items():
        plan.reject((*path, name), advice)
    for name in sorted(saved.keys() - live.keys()):
        plan.reject((*path, name), "saved, but not in the model")
    for name, value in live.items():
        if name not in saved:
            plan.reject((*path, name), "in the model, but was not saved")
        elif isinstance(value, Tensor) and not name.endswith("_extra_state"):
            tensors.check(value, saved[name], (*path, name), plan)


def _rehearse(
    module: nn.Module,
    load: Callable[[Callable[[Tensor, Any], bool]], None],
    saved: dict[str, Any],
    taken: set[str],
    path: Path,
    plan: LoadPlan,
) -> None:
    """Load the module and undo that. Reject what it refuses, and what it would have to cast."""
    held = set(map(id, _tensors_of(module)))
    names = {id(value): name for name, value in saved.items()}
    found = len(plan.problems)

    def check_copy(target: Tensor, source: Any) -> bool:
        if id(target) in held and id(source) in names:
            tensors.check(target, source, (*path, names[id(source)]), plan)
        elif tensors.describe(target) != tensors.describe(source):
            return False
        is_plain = type(target) in (Tensor, nn.Parameter) and tensors.is_dense(target)
        if is_plain and target.numel() <= _REHEARSED_ELEMENTS:
            _copy(target, source)  # A hook may go on to read it, as it would a size or a flag.
        return True

    with _writable(module), rehearsal.undone(module):
        try:
            load(check_copy)
        except Exception as error:
            # Hooks may have changed the module by now, so compare with what it has become.
            del plan.problems[found:]
            _compare(_without(state_of(module), taken), saved, path, plan)
            if len(plan.problems) == found or not str(error).startswith("Error(s) in loading"):
                plan.reject(path, f"refused by its load_state_dict ({error!r})")


def _load(
    module: nn.Module,
    saved: dict[str, Any],
    versions: Mapping[str, Any],
    copy: Callable[[Tensor, Any], bool],
) -> None:
    """Call the module's `load_state_dict`, with `copy` in place of torch's copying of tensors."""
    # The containers are copied, because a hook may change them.
    state: Any = OrderedDict(
        (wrapped_key(name, module), tree_map(lambda leaf: leaf, value))
        for name, value in saved.items()
    )
    state._metadata = {
        key: dict(versions.get(plain_key(key, module), {}))
        for key, _ in module.named_modules(remove_duplicate=False)
    }
    with _writable(module):
        reparametrized.prune_as_saved(module, state)
        bitsandbytes.cast_biases(module, state)
        with rehearsal.ReplaceCopies(copy):
            module.load_state_dict(state)


def _copy(target: Tensor, source: Any) -> bool:
    """Copy a tensor that fits. torch's own copy fails on expanded views and on some dtypes."""
    fits = tensors.describe(target) == tensors.describe(source)
    if fits and source is not target:
        tensors.copy_in(target, source)
    return fits


def _writable(module: nn.Module) -> Any:
    """A module that was built in inference mode can be written to only in that mode."""
    initialised = (one for one in _tensors_of(module) if not torch.nn.parameter.is_lazy(one))
    return torch.inference_mode(any(one.is_inference() for one in initialised))
