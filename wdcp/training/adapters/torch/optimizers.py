"""Optimizers: telling the codec what they do, and loading them without a change of dtype."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wdcp.codec.snapshot import AdamUpdate
from wdcp.format.tree import Path
from wdcp.training.adapters.base import Loading, SavedObject, Stepped, Walk
from wdcp.training.adapters.torch import tensors

_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")
# State under these names has its parameter's shape in all of torch's own optimizers.
_PER_ELEMENT = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax"}


def stepped(optimizer: Optimizer, walk: Walk) -> Iterator[Stepped]:
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return
    for group in optimizer.param_groups:
        update = partial(
            AdamUpdate,
            id(optimizer),
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)),
        )
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            members = (weight, *(state.get(key) for key in _ADAM_STATE))
            names = [walk.name_of(one) for one in members]
            if all(names):
                yield Stepped(tuple(filter(None, names[:3])), str(names[3]), update)


def plan_load(optimizer: Optimizer, saved: SavedObject, path: Path, loading: Loading) -> None:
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
            if (
                name in _PER_ELEMENT
                and value is not None
                and not torch.nn.parameter.is_lazy(weight)
            ):
                shapes = [f"shape {list(one.shape)}" for one in (value, weight)]
                loading.compare((*path, "state", key, name), *shapes)
    loading.actions.append(partial(_load, optimizer, state, weights))


def _load(optimizer: Optimizer, state: Any, weights: dict[Any, Tensor]) -> None:
    optimizer.load_state_dict(state)
    for key, weight in weights.items():
        if isinstance(state["state"][key], dict):
            optimizer.state[weight] = _as_saved(
                optimizer.state[weight], state["state"][key], weight
            )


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
        for key in saved.keys() & loaded.keys():
            loaded[key] = _as_saved(loaded[key], saved[key], weight)
    elif type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(_as_saved(*pair, weight) for pair in zip(loaded, saved, strict=True))
    elif isinstance(saved, str):  # torch takes text for a sequence, and mangles it.
        return saved
    return loaded
