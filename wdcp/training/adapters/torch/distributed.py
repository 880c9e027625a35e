"""What torch.distributed knows: who the ranks are, and which tensors they hold together."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wdcp.errors import UsageError
from wdcp.format.part import Box
from wdcp.format.tree import Path, dotted
from wdcp.training.adapters.base import Region, Shard, Sharing, refuse
from wdcp.training.adapters.torch import modules, optimizers
from wdcp.training.adapters.torch.tensors import is_dtensor
from wdcp.training.distributed.coordinator import Coordinator

# These shard state in ways of their own, under names that say nothing of it.
_UNSUPPORTED_PACKAGES = {"deepspeed": "DeepSpeed", "fairscale": "FairScale"}
_UNSUPPORTED_CLASSES = {
    "ZeroRedundancyOptimizer",
    "FullyShardedDataParallel",
    "DistributedOptimizer",
    "DistributedFusedAdam",
}


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def team(group: Any) -> Coordinator:
    if not is_running():
        if group not in (None, "local"):
            raise UsageError('group must be "local", unless torch.distributed has been started.')
        return Coordinator([0], 0, None)
    if group == "local":
        return Coordinator([dist.get_rank()], 0, None)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UsageError(f'group must be "local" or a process group with this rank, not {group!r}.')
    members = dist.get_process_group_ranks(group or dist.GroupMember.WORLD)
    prefix = f"wdcp/{zlib.crc32(repr(members).encode())}"
    store: Any = dist.distributed_c10d._get_default_store()
    # A connection of our own is not held up when training blocks on the store.
    board: Any = dist.PrefixStore(prefix, store.clone() if hasattr(store, "clone") else store)
    return Coordinator(members, members.index(dist.get_rank()), board)


def check_supported(value: Any, path: Path) -> None:
    inside: Any = value.modules() if isinstance(value, nn.Module) and is_running() else [value]
    for one in inside:
        kind: type = type(one)
        partitioned = any(hasattr(p, "ds_id") for p in getattr(one, "_parameters", {}).values())
        if name := "DeepSpeed" if partitioned else _unsupported(kind):
            hint = "Use DDP, or FSDP2 (fully_shard), with an ordinary optimizer."
            raise refuse(path, f"sharded by {name}, which wdcp cannot put together", hint)


@lru_cache(maxsize=1024)
def _unsupported(kind: type) -> str | None:
    for base in kind.__mro__:
        if base.__name__ in _UNSUPPORTED_CLASSES:
            return base.__name__
        if name := _UNSUPPORTED_PACKAGES.get(base.__module__.partition(".")[0]):
            return name
    return None


def sharing(objects: Sequence[Any], values: Mapping[str, Any]) -> Sharing:
    found = Sharing([], [])
    if not is_running():
        return found
    for name, value in values.items():
        if is_dtensor(value):
            found.shares.append((value, _share_of(value, (name,))))
    groups: dict[Tensor, Any] = {}
    for wrapper in _ddp_wrappers(objects):
        ignored = wrapper.parameters_to_ignore
        for name, weight in wrapper.module.named_parameters():
            if name not in ignored and not is_dtensor(weight):
                groups[weight] = wrapper.process_group
        if wrapper.broadcast_buffers:
            found.leading.extend(
                one for n, one in wrapper.module.named_buffers() if n not in ignored
            )
    for optimizer in map(optimizers.unwrapped, objects):
        # Only torch's own optimizers are known to keep the same state on every rank.
        if isinstance(optimizer, torch.optim.Optimizer) and type(optimizer).__module__.startswith(
            "torch.optim"
        ):
            for weight, state in optimizer.state.items():
                for key, value in state.items() if weight in groups else ():
                    if key != "step" and isinstance(value, Tensor) and value.shape == weight.shape:
                        groups[value] = groups[weight]
    ranks = {group: frozenset(dist.get_process_group_ranks(group)) for group in {*groups.values()}}
    for tensor, group in groups.items():
        whole = Box((0,) * tensor.ndim, tuple(tensor.shape))
        share = Shard(tensor.detach(), whole, ranks[group], group.size(), group.rank())
        found.shares.append((tensor, share))
    return found


def _ddp_wrappers(objects: Sequence[Any]) -> Iterator[Any]:
    for module in (one for one in objects if isinstance(one, nn.Module)):
        ddp = nn.parallel.DistributedDataParallel
        yield from (one for one in module.modules() if isinstance(one, ddp))


def _share_of(tensor: Any, path: Path) -> Shard:
    layout = _layout(tensor.device_mesh, tensor.placements, tensor.shape)
    if layout is None or layout[0].shape != tensor._local_tensor.shape:
        what = f"a DTensor placed as {tensor.placements}, of which this rank holds no one block"
        raise refuse(path, what, "Redistribute it to Shard or Replicate placements.")
    return Shard(tensor._local_tensor.detach(), *layout)


@lru_cache(maxsize=4096)
def _layout(mesh: Any, placements: Any, shape: Any) -> tuple[Box, frozenset[int], int, int] | None:
    """This rank's block, the mesh's ranks, how many hold that block, and which of them this is."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if (where := mesh.get_coordinate()) is None:
        return None
    copies, copy = 1, 0
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            copies, copy = copies * mesh.size(axis), copy * mesh.size(axis) + where[axis]
        elif placement.is_partial() or not _is_one_block(mesh, placements, shape, axis):
            return None
    sides, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    # torch puts an empty shard anywhere.
    box = Box(tuple(offset) if all(sides) else (0,) * len(shape), tuple(sides))
    return box, frozenset(mesh.mesh.flatten().tolist()), copies, copy


def _is_one_block(mesh: Any, placements: Any, shape: Any, axis: int) -> bool:
    """A strided shard is one only as FSDP2 makes it: evenly, on top of tensor parallelism."""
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
    """The blocks of this live value that this rank needs. An optimizer's go by their prefix."""
    if not is_running():
        return
    if is_dtensor(value):
        box = _share_of(value, path).box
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
