"""Loading optimizers, without a change of dtype."""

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
from wdcp.training.adapters.base import LoadPlan, SavedObject
from wdcp.training.adapters.torch import tensors

# State under these names has its parameter's shape in all of torch's own optimizers.
_PER_ELEMENT = {"exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance"}
_PER_ELEMENT |= {"exp_avg_sq", "exp_inf"}
# Adafactor's state has that shape too, but for one axis.
_AVERAGED_AXIS = {"row_var": -1, "col_var": -2}
_SEQUENCES = (list, tuple, deque)
# torch rebuilds whatever it can iterate, item by item, which garbles these or fails on them.
_MANGLED = (str, range, np.ndarray)
_WRAPPED = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}


def unwrapped(value: Any) -> Any:
    """The optimizer or scheduler within Accelerate's wrappers, or else the value itself."""
    while child := _WRAPPED.get(type(value).__name__):
        value = getattr(value, child)
    return value


def plan_load(optimizer: Optimizer, saved: SavedObject, path: Path, loading: LoadPlan) -> None:
    state = saved.state
    own = type(optimizer).__module__.startswith("torch.optim")
    if own and isinstance(getattr(torch.optim, saved.kind, None), type):
        loading.compare(path, saved.kind, type(optimizer).__name__)
    if not (isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()):
        if own:
            loading.reject(path, f"saved as a {saved.kind}, but is now an optimizer")
        loading.actions.append(partial(optimizer.load_state_dict, state))
        return
    saved_groups, groups = (
        [group["params"] for group in side]
        for side in (state["param_groups"], optimizer.param_groups)
    )
    sizes = [f"groups of {[*map(len, side)]} parameters" for side in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        loading.compare(path, *sizes)
        return
    weights = {
        key: weight
        for keys, group in zip(saved_groups, groups, strict=True)
        for key, weight in zip(keys, group, strict=True)
        if key in state["state"]
    }
    for key, weight in weights.items() if own else ():
        for name, value in state["state"][key].items():
            if isinstance(value, Tensor) and (shape := _shape_of_state(name, weight)) is not None:
                shapes = f"shape {list(value.shape)}", f"shape {shape}"
                loading.compare((*path, "state", key, name), *shapes)
    loading.actions.append(partial(_load, optimizer, state, weights))


def _shape_of_state(name: str, weight: Tensor) -> list[int] | None:
    if torch.nn.parameter.is_lazy(weight) or not (name in _PER_ELEMENT or name in _AVERAGED_AXIS):
        return None
    shape = list(weight.shape)
    if name in _AVERAGED_AXIS and len(shape) > 1:
        shape[_AVERAGED_AXIS[name]] = 1
    return shape


@torch.inference_mode(False)  # Training could not update state that was made in that mode.
def _load(optimizer: Optimizer, state: Any, weights: dict[Any, Tensor]) -> None:
    held = {key: state["state"][key] for key in weights if isinstance(state["state"][key], dict)}
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        state = {**state, "state": {**state["state"], **_without_mangled(held)}}
    optimizer.load_state_dict(state)
    for key, saved in held.items():
        weight = weights[key]
        optimizer.state[weight] = _as_saved(optimizer.state[weight], saved, weight)


def _as_saved(loaded: Any, saved: Any, weight: Tensor) -> Any:
    """torch casts loaded state to the weight's dtype. Keep only its choice of device."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        dense = saved.layout is weight.layout is torch.strided
        if dense and saved.shape == weight.shape and not weight.is_contiguous():
            # Fused optimizers take the state to be laid out like the weight.
            laid_out = torch.empty_like(weight, dtype=saved.dtype, device=loaded.device)
            tensors.copy_in(laid_out, saved)
            return laid_out
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        restored = copy.copy(saved)
        restored.clear()
        for key, value in loaded.items():
            restored[key] = _as_saved(value, saved[key], weight) if key in saved else value
        return restored
    if type(saved) in _SEQUENCES and type(loaded) is type(saved) and len(loaded) == len(saved):
        items = [_as_saved(*pair, weight) for pair in zip(loaded, saved, strict=True)]
        return deque(items, saved.maxlen) if type(saved) is deque else type(saved)(items)
    return saved if isinstance(saved, _MANGLED) else loaded


def _without_mangled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_mangled(one) for key, one in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)(map(_without_mangled, value))
    return None if isinstance(value, _MANGLED) else value
