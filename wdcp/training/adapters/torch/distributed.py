"""torch.distributed: how DDP and DTensors lay tensors across them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wdcp.format.part import Box
from wdcp.format.records import Hasher
from wdcp.format.tree import Path, dotted
from wdcp.training.adapters.base import Region, Shard, unstorable
from wdcp.training.adapters.torch import modules
from wdcp.training.adapters.torch.tensors import as_bytes, is_dtensor
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.distributed.sharding import PresumedShard


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def shards(objects: Sequence[Any], tensors: Mapping[str, Any]) -> list[tuple[Any, Shard]]:
    if not is_running():
        return []
    found = [(each, _shard_of(each, (name,))) for name, each in tensors.items() if is_dtensor(each)]
    groups, presumed = _replicated_by_ddp(objects)
    ranks = {group: frozenset(dist.get_process_group_ranks(group)) for group in {*groups.values()}}
    for tensor, group in groups.items():
        whole = Box((0,) * tensor.ndim, tuple(tensor.shape))
        kind = PresumedShard if tensor in presumed else Shard
        shard = kind(tensor.detach(), whole, ranks[group], group.size(), group.rank())
        found.append((tensor, shard))
    return found


def broadcast_buffers(objects: Sequence[Any]) -> list[Any]:
    return [
        buffer
        for wrapper in _ddp_wrappers(objects)
        for name, buffer in wrapper.module.named_buffers()
        if wrapper.broadcast_buffers and name not in wrapper.parameters_to_ignore
    ]


def digest(local: Tensor) -> bytes:
    return Hasher(as_bytes(local).numpy().data).digest()


def _replicated_by_ddp(objects: Sequence[Any]) -> tuple[dict[Tensor, Any], set[Tensor]]:
    """Return DDP's weights and their optimizer state, each with its process group.

    Also return the state that is only presumed to be equal on all ranks. DDP makes the gradients
    equal, but only torch's own optimizers are known to do the same with them on every rank.
    """
    groups: dict[Tensor, Any] = {
        weight: wrapper.process_group
        for wrapper in _ddp_wrappers(objects)
        for name, weight in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore and not is_dtensor(weight)
    }
    presumed: set[Tensor] = set()
    for optimizer in map(unwrap, objects) if groups else ():
        if not isinstance(optimizer, torch.optim.Optimizer):
            continue
        is_builtin = type(optimizer).__module__.startswith("torch.optim")
        for weight, state in optimizer.state.items():
            for key, value in state.items() if weight in groups and isinstance(state, dict) else ():
                # Each rank keeps the counter, which it reads to predict the step.
                if key == "step" or not isinstance(value, Tensor) or value in groups:
                    continue
                if not is_builtin:
                    presumed.add(value)
                if not is_builtin or value.shape == weight.shape:
                    groups[value] = groups[weight]
    return groups, presumed


def _ddp_wrappers(objects: Sequence[Any]) -> Iterator[Any]:
    ddp = nn.parallel.DistributedDataParallel
    for root in objects if is_running() else ():
        if isinstance(root, nn.Module):
            yield from (module for module in root.modules() if isinstance(module, ddp))


def _shard_of(tensor: Any, path: Path) -> Shard:
    layout = _layout(tensor.device_mesh, tensor.placements, tensor.shape)
    if layout is None or layout[0].shape != tensor._local_tensor.shape:
        what = f"a DTensor placed as {tensor.placements}, of which this rank holds no one block"
        raise unstorable(path, what, "Redistribute it to Shard or Replicate placements.")
    return Shard(tensor._local_tensor.detach(), *layout)


@lru_cache(maxsize=4096)
def _layout(mesh: Any, placements: Any, shape: Any) -> tuple[Box, frozenset[int], int, int] | None:
    """Return a `Shard`'s fields from `box` on, or None if this rank holds no single block."""
    try:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
    except ImportError:  # In torch 2.4, the package is still private.
        from torch.distributed._tensor._utils import (  # type: ignore[import-not-found, no-redef]
            compute_local_shape_and_global_offset,
        )

    if (where := mesh.get_coordinate()) is None:
        return None
    replicas, replica = 1, 0
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            replicas, replica = replicas * mesh.size(axis), replica * mesh.size(axis) + where[axis]
        elif placement.is_partial() or not _is_one_block(mesh, placements, shape, axis):
            return None
    sides, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    # torch may give an empty shard an offset outside the tensor.
    box = Box(tuple(offset) if all(sides) else (0,) * len(shape), tuple(sides))
    return box, frozenset(mesh.mesh.flatten().tolist()), replicas, replica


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


def regions(value: Any, path: Path) -> Iterator[tuple[str, Region]]:
    """Yield the blocks that this rank needs. An optimizer's state takes its weight's, by prefix."""
    if not is_running():
        return
    if is_dtensor(value):
        box = _shard_of(value, path).box
        yield dotted(path), Region(tuple(value.shape), box, partial(_shard_like, value))
    elif isinstance(value, torch.optim.Optimizer):
        weights = (weight for group in value.param_groups for weight in group["params"])
        for number, weight in enumerate(weights):
            yield from regions(weight, (*path, "state", number))
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from regions(child, (*path, key))
    elif isinstance(value, nn.Module):
        yield from regions(modules.state_of(value), path)
    # Asking a data loader for its state would start it.
    elif hasattr(value, "load_state_dict") and not isinstance(
        value, type | torch.utils.data.DataLoader
    ):
        yield from regions(value.state_dict(), path)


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
