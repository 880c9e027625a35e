"""Where each of DeepSpeed's optimizer wrappers keeps the master weights of each parameter.

A wrapper gives the real optimizer float32 masters to step, and rounds them into the model's weights
after each step. So only the masters are saved, and a load rounds them again.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wdcp.training.adapters.torch.partitions import Partition


class Layout:
    """The layout of an engine without ZeRO in float32. The optimizer steps the model's weights."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.rank, self.ranks = dist.get_rank(), all_ranks()

    @property
    def optimizer(self) -> Any:
        """The optimizer that steps the masters."""
        return self.wrapper

    def groups(self) -> list[list[Partition]]:
        """Return this rank's part of each parameter, for each of the optimizer's groups."""
        return [
            [self._whole(weight, weight) for weight in group["params"]]
            for group in self.optimizer.param_groups
        ]

    def update_model(self) -> None:
        """Set the model's weights from the masters. All ranks must call this."""

    def _whole(self, weight: Tensor, masters: Tensor, start: int = 0) -> Partition:
        """Describe a parameter of which every rank has all the masters, from `start` on."""
        shape, length = tuple(weight.shape), weight.numel()
        return Partition(weight, shape, masters, 0, start, length, self.ranks, self.ranks)


class _Wrapped(Layout):
    @property
    def optimizer(self) -> Any:
        return self.wrapper.optimizer


class _Unfused(_Wrapped):
    """Without ZeRO, in 16 bits: every rank has a master for each parameter."""

    def groups(self) -> list[list[Partition]]:
        groups = zip(self.wrapper.fp16_groups, self.wrapper.fp32_groups, strict=True)
        return [[*map(self._whole, weights, masters)] for weights, masters in groups]

    def update_model(self) -> None:
        for group in self.groups():
            for one in group:
                one.weight.data.copy_(one.local_weight().view(one.shape))


class _Fused(_Unfused):
    """The same with FusedAdam, for which the masters of a group are concatenated."""

    def groups(self) -> list[list[Partition]]:
        groups = zip(self.wrapper.fp16_groups, self.wrapper.fp32_groups_flat, strict=True)
        return [
            [self._whole(weight, masters, start) for weight, start in _concatenated(weights)]
            for weights, masters in groups
        ]


class _Sliced(_Wrapped):
    """Stages 1 and 2: each group is concatenated, padded, and cut into one slice for each rank."""

    def groups(self) -> list[list[Partition]]:
        zero, found = self.wrapper, []
        for number, masters in enumerate(zero.single_partition_of_fp32_groups):
            # The concatenation may be in another order than the group, and may have gaps.
            order = zero.round_robin_bit16_groups[number]
            starts = dict(zip(order, zero.round_robin_bit16_offsets[number], strict=True))
            weights = zero.bit16_groups[number]
            found.append([self._slice(weight, starts[weight], masters) for weight in weights])
        return found

    def update_model(self) -> None:
        self.wrapper.update_lp_params()
        # Without this, DeepSpeed's `safe_get_full_optimizer_state` would not see the new moments.
        self.wrapper._relink_hp_params_optimizer_state()

    def _slice(self, weight: Tensor, start: int, masters: Tensor) -> Partition:
        """Describe this rank's part of the parameter that begins at `start` of its group."""
        own_start = self.rank * len(masters)
        offset, stop = (
            _clamp(edge - start, weight.numel()) for edge in (own_start, own_start + len(masters))
        )
        start = _clamp(start - own_start, len(masters))
        shape = tuple(weight.shape)
        return Partition(weight, shape, masters, offset, start, stop - offset, self.ranks)


class _SlicedBfloat16(_Sliced):
    """Stage 1 with bfloat16 weights and float32 gradients, which has a wrapper of its own."""

    def groups(self) -> list[list[Partition]]:
        groups = zip(self.wrapper.bf16_groups, self.wrapper.fp32_groups_flat_partition, strict=True)
        return [
            [self._slice(weight, start, masters) for weight, start in _concatenated(weights)]
            for weights, masters in groups
        ]


class _Split(_Wrapped):
    """Stage 3: each parameter is split over the ranks. A rank joins its parts by subgroup."""

    def groups(self) -> list[list[Partition]]:
        zero = self.wrapper
        found: list[list[Partition]] = [[] for _ in self.optimizer.param_groups]
        for number, masters in enumerate(zero.fp32_partitioned_groups_flat):
            group, start = found[zero.sub_group_to_group_id[number]], 0
            for weight in zero.fp16_groups[number]:
                group.append(split_partition(weight, masters, start))
                start += weight.ds_tensor.ds_numel
        return found

    def update_model(self) -> None:
        zero = self.wrapper
        pairs = zip(
            zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True
        )
        for weights, masters in pairs:
            weights.data.copy_(masters.data)
        # Small and recently used parameters stay gathered, and those copies are now out of date.
        zero.checkpoint_event_prologue()
        zero.checkpoint_event_epilogue()


class _Untrained(Layout):
    """An engine that has no optimizer, such as that of a reference model."""

    @property
    def optimizer(self) -> None:
        return None

    def groups(self) -> list[list[Partition]]:
        return []

    def update_model(self) -> None:
        if hasattr(self.wrapper, "partition_all_parameters"):
            self.wrapper.partition_all_parameters()


# Subclasses are left out on purpose: DeepSpeed's own keep state in other places too.
_LAYOUTS: dict[str, type[Layout]] = {
    "FP16_UnfusedOptimizer": _Unfused,
    "FP16_Optimizer": _Fused,
    "DeepSpeedZeroOptimizer": _Sliced,
    "BF16_Optimizer": _SlicedBfloat16,
    "DeepSpeedZeroOptimizer_Stage3": _Split,
}


def layout_of(engine: Any) -> Layout:
    wrapper = engine.optimizer
    if engine.basic_optimizer is None:
        return _Untrained(wrapper)
    return _LAYOUTS.get(type(wrapper).__name__, Layout)(wrapper)


def is_known(engine: Any) -> bool:
    """Return whether `layout_of` describes this engine's optimizer wrapper."""
    return type(layout_of(engine)) is not Layout or engine.optimizer is engine.basic_optimizer


def split_partition(weight: Any, held: Tensor, start: int = 0) -> Partition:
    """Describe this rank's part of a stage 3 parameter, which lies in `held` from `start` on."""
    rank, padded = dist.get_rank(), weight.ds_tensor.ds_numel
    offset, stop = (_clamp(edge * padded, weight.ds_numel) for edge in (rank, rank + 1))
    shape = tuple(weight.ds_shape)
    return Partition(weight, shape, held, offset, start, stop - offset, all_ranks())


def all_ranks() -> range:
    """Return the ranks of an engine. These are all, since other layouts are refused."""
    return range(dist.get_world_size())


def _concatenated(weights: Sequence[Tensor]) -> Iterable[tuple[Tensor, int]]:
    """Pair each weight with its start in the concatenation of them all."""
    return zip(weights, accumulate(map(torch.numel, weights), initial=0), strict=False)


def _clamp(position: int, length: int) -> int:
    return min(max(position, 0), length)
