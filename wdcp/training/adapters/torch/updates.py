"""Describing torch's optimizers to the codec: which tensors they step, and with what settings."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wdcp.codec.hints import Hints, as_number
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.adapters.torch.partitions import PartitionedOptimizer
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.save.flatten import Flattener


def before_each_step(callback: Callable[[], None]) -> Callable[[], None]:
    return register_optimizer_step_pre_hook(lambda *_: callback()).remove


def specs(flat: Flattener) -> Iterator[OptimizerSpec]:
    return (spec for value in flat.objects.values() for spec in _specs_of(value, flat))


def _specs_of(value: Any, flat: Flattener) -> Iterator[OptimizerSpec]:
    if isinstance(value, PartitionedOptimizer):
        optimizer, groups = value.optimizer, value.stepped_groups()
    elif isinstance(value, Optimizer):
        optimizer = unwrap(value)
        groups = (
            (group, [(weight, optimizer.state.get(weight, {})) for weight in group["params"]])
            for group in optimizer.param_groups
        )
    else:
        return
    for group, weights in groups:
        hints = Hints.of(optimizer, group)
        for weight, state in weights:
            items = state.items() if isinstance(state, dict) else ()
            names = {
                str(key): name
                for key, value in items
                if isinstance(value, torch.Tensor) and (name := flat.name_of(value))
            }
            counter = names.pop("step", None)
            step = None if counter or not items else as_number(state.get("step"))
            yield OptimizerSpec(
                kind=type(optimizer).__name__,
                weight=flat.name_of(weight),
                state=names,
                counter=counter,
                # Plain SGD keeps no state, and when fused it leaves no other trace either.
                active=bool(state) or (isinstance(optimizer, SGD) and bool(group.get("fused"))),
                hints=hints if step is None else hints._replace(step=step),
                hooked=not group.get("capturable"),
                builtin=type(optimizer).__module__.startswith("torch.optim"),
            )
