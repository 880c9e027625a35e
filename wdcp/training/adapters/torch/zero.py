"""The view of `ZeroRedundancyOptimizer`, which has one rank step each parameter and send it on."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist

from wdcp.format.tree import Path
from wdcp.training.adapters.base import is_instance, unstorable
from wdcp.training.adapters.stacks import View, is_flattened
from wdcp.training.adapters.torch.partitions import PartitionedOptimizer, Whole
from wdcp.training.adapters.torch.tensors import is_dtensor


def view_of(value: Any) -> View | None:
    is_zero = is_instance(value, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    return ZeroView(value) if is_zero else None


class ZeroView(PartitionedOptimizer):
    def __init__(self, zero: Any) -> None:
        self._zero = zero
        # With `overlap_with_ddp`, there is no local optimizer until the second step.
        local = None if zero._overlap_with_ddp else zero.optim
        own = {one for group in local.param_groups for one in group["params"]} if local else set()
        # A resume may be about to add a group, whose parameters have no owner yet.
        others = set(zero._param_to_rank) - own if local else set()
        ranks = dist.get_process_group_ranks(zero.process_group)
        self._owned = [
            [Whole(one, None if one in others else one, ranks) for one in group["params"]]
            for group in zero.param_groups
        ]
        super().__init__(local, self._owned, spread=True)

    @property
    def settings(self) -> list[dict[str, Any]]:
        return list(self._zero.param_groups)  # Each step copies these to the local optimizer.

    def members(self) -> Iterable[tuple[Path, Any]]:
        return [((), self._zero)]

    def declarations(self) -> Iterator[tuple[Any, Any]]:
        # A weight can be predicted only by the rank that has its moments.
        for group in self._owned:
            yield from ((part.weight, part.declared_weight()) for part in group)

    def check(self, path: Path) -> None:
        weights = (part.weight for group in self._owned for part in group)
        if self._zero._overlap_with_ddp:
            what, hint = "with overlap_with_ddp=True", "Turn that option off."
        elif any(is_dtensor(one) or is_flattened(one) for one in weights):
            what, hint = "of parameters that are sharded already", "Use an ordinary optimizer."
        elif self.kind == "LBFGS":
            what, hint = "of LBFGS, whose state spans parameters", "Use another optimizer."
        else:
            return
        raise unstorable(path, f"a ZeroRedundancyOptimizer {what}", hint)

    def load_state_dict(self, state: Any) -> None:
        # Groups may have been added since this view was made.
        PartitionedOptimizer.load_state_dict(ZeroView(self._zero), state)
