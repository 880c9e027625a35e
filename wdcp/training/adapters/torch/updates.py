"""Describing torch's optimizers to the codec: which tensors they step, and by what rule."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wdcp.codec.predictors.adam import AdamUpdate
from wdcp.codec.predictors.base import Update
from wdcp.codec.predictors.sgd import SgdUpdate
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.save.flatten import Flattener


def before_each_step(callback: Callable[[], None]) -> Callable[[], None]:
    return register_optimizer_step_pre_hook(lambda *_: callback()).remove


def specs(value: Any, flat: Flattener) -> Iterator[OptimizerSpec]:
    if not isinstance(value, Optimizer):
        return
    optimizer = unwrap(value)
    for group in optimizer.param_groups:
        moments, update = _rule(optimizer, group)
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            names = {
                key: flat.name_of(tensor)
                for key, tensor in (state.items() if isinstance(state, dict) else ())
                if isinstance(tensor, torch.Tensor)
            }
            counter = names.pop("step", None)
            bundled = [flat.name_of(weight), *(names.pop(key, None) for key in moments)]
            yield OptimizerSpec(
                kind=type(optimizer).__name__,
                weight=bundled[0],
                moments=tuple(filter(None, bundled[1:])),
                others=tuple(filter(None, names.values())),
                counter=counter,
                # Plain SGD keeps no state, and when fused it leaves no other trace either.
                active=bool(state) or (isinstance(optimizer, SGD) and bool(group.get("fused"))),
                update=update if all(bundled) else None,
            )


def _rule(
    optimizer: Optimizer, group: dict[str, Any]
) -> tuple[tuple[str, ...], Callable[[float], Update] | None]:
    """Return the moments' keys, and a function from the count of steps to the update."""
    if isinstance(optimizer, Adam | AdamW):
        adam = partial(
            AdamUpdate,
            id(optimizer),
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=group.get("decoupled_weight_decay", isinstance(optimizer, AdamW)),
            fused=bool(group.get("fused")),
        )
        return ("exp_avg", "exp_avg_sq"), lru_cache(adam)
    if isinstance(optimizer, SGD):
        settings = (float(group[key]) for key in ("lr", "momentum", "dampening", "weight_decay"))
        lr, momentum, dampening, decay = settings
        sgd = SgdUpdate(id(optimizer), lr, momentum, dampening, decay, group["nesterov"])
        return ("momentum_buffer",), lambda _: sgd
    return (), None
