"""Arrays that lie across devices and processes: declaring their blocks, and putting them back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from wdcp.errors import MismatchError
from wdcp.format.part import Box, Shape
from wdcp.format.tree import Path
from wdcp.training.adapters.base import Region
from wdcp.training.adapters.jax import nodes
from wdcp.training.adapters.jax.arrays import (
    box_of,
    fits_jax,
    is_key,
    local_boxes,
    local_shards,
    sharding_of,
    within,
)
from wdcp.training.adapters.jax.pairing import pair
from wdcp.training.distributed.declarations import Blocks, Sharded


def declarations(
    objects: Sequence[Any], tensors: Mapping[str, Any]
) -> Iterator[tuple[Any, Blocks]]:
    """Declare each block of the arrays that other processes hold too.

    Each process keeps its own scalars, because it reads an optimizer's count to predict the step.
    """
    own = {name: one for name, one in tensors.items() if isinstance(one, jax.Array)}
    shared = {name: one for name, one in own.items() if one.ndim and not one.is_fully_addressable}
    pairs = pair(tuple((name, one.shape) for name, one in own.items())) if shared else []
    moments = {one.weight: own[next(iter(one.moments.values()))] for one in pairs}
    shards = {name: local_shards(array) for name, array in shared.items()}
    for of_array in shards.values():
        for shard in of_array.values():
            shard.copy_to_host_async()
    for name, array in shared.items():
        # On the host, taking a slice compiles nothing and needs no other process.
        sharding, held = array.sharding, {box: np.asarray(one) for box, one in shards[name].items()}
        other = moments.get(name, array).sharding
        if sharding.is_fully_replicated and other.device_set == sharding.device_set:
            # A weight is predicted only where it is cut like its moments, which ZeRO shards.
            sharding, (whole,) = other, held.values()
            held = {box: within(whole, box) for box in _own_blocks(other, array.shape)}
        holders = _holders(sharding, array.shape)
        ranks = frozenset[int]().union(*holders.values())
        blocks = (
            Sharded(held[box], array.shape, box.offset, ranks=ranks, replicas=holders[box])
            for box in _own_blocks(sharding, array.shape)
        )
        yield array, Blocks(blocks)


def buffers(objects: Sequence[Any]) -> Iterator[Any]:
    return iter(())


def expected_state(live: Any) -> None:
    return None


def region(live: Any, path: Path) -> Region | None:
    """Return the smallest box around this process's shards. The live array may be deleted."""
    if not nodes.is_array(live):
        return None
    shape = live.shape
    if is_key(live):
        shape = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, live.dtype)).shape
    sharding = sharding_of(live)
    box = _around(_own_blocks(sharding, shape)) if sharding else Box((0,) * len(shape), shape)
    return Region(shape, box, partial(_on_devices, sharding, shape, box))


def _on_devices(sharding: Any, shape: Shape, held: Box, values: Any) -> Any:
    """Make an array from the values in `held`. What JAX cannot hold is left to be rejected."""
    if not (isinstance(values, np.ndarray) and fits_jax(values)):
        return values
    if not sharding:
        return jax.device_put(values)

    def shard(index: Any) -> Any:
        box = box_of(index, shape)
        offset = tuple(at - start for at, start in zip(box.offset, held.offset, strict=True))
        return within(values, Box(offset, box.shape))

    return jax.make_array_from_callback(shape, sharding, shard, dtype=values.dtype)


@lru_cache(maxsize=1024)
def _holders(sharding: Any, shape: Shape) -> dict[Box, frozenset[int]]:
    """Return the processes that hold each block."""
    found = defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        found[box_of(index, shape)].add(device.process_index)
    return {box: frozenset(processes) for box, processes in found.items()}


def _own_blocks(sharding: Any, shape: Shape) -> list[Box]:
    """Return this process's blocks, in an order that a weight and its moments share."""
    return sorted({*local_boxes(sharding, shape).values()}, key=lambda box: box.offset)


def _around(boxes: Sequence[Box]) -> Box:
    if not boxes:
        raise MismatchError(
            "The state has an array that is on none of this process's devices. Put it in the "
            "state only on the processes that hold some of it."
        )
    starts = np.min([box.offset for box in boxes], axis=0)
    ends = np.max([np.add(box.offset, box.shape) for box in boxes], axis=0)
    return Box(tuple(map(int, starts)), tuple(map(int, ends - starts)))
