"""DDP and DTensors, as `Replicated` and `Sharded` declarations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wdcp.format.tree import Path
from wdcp.training.adapters.base import Region, unstorable
from wdcp.training.adapters.stacks import View, view_of
from wdcp.training.adapters.torch.tensors import is_dtensor
from wdcp.training.distributed.declarations import Declaration, Replicated, Sharded, part_of


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def declarations(
    objects: Sequence[Any], tensors: Mapping[str, Any]
) -> Iterator[tuple[Any, Declaration]]:
    if not is_running():
        return
    for root in _modules(objects):
        for module in root.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                yield from _replicated_by(module)
    yield from (pair for one in objects if isinstance(one, View) for pair in one.declarations())
    yield from ((one, _sharded(one, (name,))) for name, one in tensors.items() if is_dtensor(one))


def buffers(objects: Sequence[Any]) -> Iterator[Tensor]:
    holders = (one for one in objects if isinstance(one, nn.Module | View))
    return (buffer for holder in holders for buffer in holder.buffers())


def expected_state(live: Any) -> Any | None:
    if view := view_of(live):
        return view.expected_state()
    if not isinstance(live, torch.optim.Optimizer):
        return None
    return {"state": [weight for group in live.param_groups for weight in group["params"]]}


def region(live: Any, path: Path) -> Region | None:
    if not is_dtensor(live):
        return None
    return Region(tuple(live.shape), part_of(_sharded(live, path)), partial(_shard_like, live))


def _modules(objects: Sequence[Any]) -> Iterator[nn.Module]:
    return (one for one in objects if isinstance(one, nn.Module))


def _replicated_by(ddp: Any) -> Iterator[tuple[Tensor, Replicated]]:
    ranks = frozenset(dist.get_process_group_ranks(ddp.process_group))
    module, declared = ddp.module, Replicated(ddp.module, ranks=ranks)
    broadcast = module.named_buffers() if ddp.broadcast_buffers else ()
    for name, tensor in (*module.named_parameters(), *broadcast):
        if name not in ddp.parameters_to_ignore:
            yield tensor, declared


def _sharded(tensor: Any, path: Path) -> Sharded:
    layout, local = (
        _layout(tensor.device_mesh, tensor.placements, tensor.shape),
        tensor._local_tensor,
    )
    if layout is None or layout[0] != local.shape:
        what = f"a DTensor placed as {tensor.placements}, of which this rank holds no one block"
        raise unstorable(path, what, "Redistribute it to Shard or Replicate placements.")
    _, offset, ranks, replicas = layout
    return Sharded(local.detach(), tensor.shape, offset, ranks=ranks, replicas=replicas)


@lru_cache(maxsize=4096)
def _layout(mesh: Any, placements: Any, shape: Any) -> tuple[Any, Any, Any, Any] | None:
    """Return the sides and offset of this rank's block, and `Sharded`'s ranks and replicas.

    Return None if this rank holds no single block.
    """
    try:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
    except ImportError:  # In torch 2.4, the package is still private.
        from torch.distributed._tensor._utils import (  # type: ignore[import-not-found, no-redef]
            compute_local_shape_and_global_offset,
        )

    if (where := mesh.get_coordinate()) is None:
        return None
    alike: list[int | slice] = []
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            alike.append(slice(None))
        elif placement.is_partial() or not _is_one_block(mesh, placements, shape, axis):
            return None
        else:
            alike.append(where[axis])
    sides, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    ranks, replicas = (one.flatten().tolist() for one in (mesh.mesh, mesh.mesh[tuple(alike)]))
    return tuple(sides), offset, frozenset(ranks), frozenset(replicas)


def _is_one_block(mesh: Any, placements: Any, shape: Any, axis: int) -> bool:
    """A strided shard is one block only as FSDP2 makes it: evenly, over tensor parallelism."""
    placement = placements[axis]
    if not hasattr(placement, "split_factor"):
        return bool(placement.is_shard())
    inner = math.prod(
        mesh.size(later)
        for later in range(axis + 1, len(placements))
        if getattr(placements[later], "dim", None) == placement.dim
    )
    return bool(
        placement.split_factor == inner and shape[placement.dim] % (inner * mesh.size(axis)) == 0
    )


def _shard_like(live: Any, local: Tensor) -> Tensor:
    sharded: Tensor = type(live).from_local(
        local.to(live.device),
        live.device_mesh,
        live.placements,
        run_check=False,
        shape=live.shape,
        stride=live.stride(),
    )
    return sharded
