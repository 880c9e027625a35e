"""Deciding which rank stores which part of a tensor, and checking that the ranks agree."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from wdcp.errors import UnstorableError
from wdcp.format.part import Box, FlatRange, Piece
from wdcp.training.adapters.base import unstorable
from wdcp.training.distributed.coordinator import Exchange
from wdcp.training.distributed.declarations import Declaration, Sharded, part_of

# Smaller slices would cost more in index records than they save in time.
_MIN_SLICE_ELEMENTS = 1 << 16
_PRIME = (1 << 61) - 1


class Shard(NamedTuple):
    """This rank's part of a tensor that `ranks` hold together. It is a declaration, filled in."""

    local: Any
    shape: tuple[int, ...]
    part: Box | FlatRange
    ranks: frozenset[int]
    # How many ranks hold this same part, and which of them this rank is.
    replicas: int
    replica: int


class Cover(NamedTuple):
    """What a rank takes a shared tensor to be, and a checksum of the elements that it stores."""

    dtype: str
    shape: tuple[int, ...]
    checksum: int


class Evidence(NamedTuple):
    """What the leader needs from a rank to check a base's layout, by the tensors' names."""

    replica_digests: Mapping[str, bytes] = {}
    covers: Mapping[str, Cover] = {}


def resolve(name: str, declared: Declaration, value: Any, job: frozenset[int], rank: int) -> Shard:
    """Fill in a declaration about the tensor `value`, for this `rank` of the ranks in `job`."""
    ranks = job if declared.ranks is None else frozenset(declared.ranks)
    if isinstance(declared, Sharded):
        value, shape, part = declared.local, tuple(map(int, declared.shape)), part_of(declared)
        holders = frozenset([rank] if declared.replicas is None else declared.replicas)
    else:
        shape, holders = tuple(value.shape), ranks
        part = Box((0,) * len(shape), shape)
    if rank not in holders or not (holders is ranks or holders <= ranks):
        what = f"declared with the ranks {sorted(ranks)} and the replicas {sorted(holders)}"
        hint = f"The replicas must be among the ranks, and include this rank, {rank}."
        raise unstorable((name,), what, hint)
    return Shard(value, shape, part, ranks, len(holders), _position(holders, rank))


@lru_cache(maxsize=64)
def _position(ranks: frozenset[int], rank: int) -> int:
    return sorted(ranks).index(rank)


def is_shared(name: str, shards: Sequence[Shard], job: frozenset[int]) -> bool:
    """Return whether the saving ranks divide this tensor. If not, this rank stores all of it."""
    if len(ranks := shards[0].ranks) > 1 and (ranks is job or ranks <= job):
        return True
    if sum(math.prod(one.local.shape) for one in shards) != math.prod(shards[0].shape):
        hint = "Give Checkpointer a group that has all of its ranks."
        raise unstorable((name,), "sharded over ranks that are not saving", hint)
    return False


def stored_name(name: str, shard: Shard, job: frozenset[int]) -> str:
    """Return a name that is unique, even if two pipeline stages use `name` for two tensors."""
    return name if len(shard.ranks) == len(job) else f"{name}@{min(shard.ranks)}"


def own_slices(shard: Shard, key: str) -> list[tuple[Box, Any]]:
    """Return the boxes of its shard that this rank stores, each with a view of its values.

    The replicas of a box split it by rows. Tensors with the same `key` are split alike.
    """
    mine = (shard.replica - zlib.crc32(key.encode())) % shard.replicas
    found = []
    for box, values in _as_boxes(shard):
        offset, shape = box.offset, box.shape
        slices = max(min(shard.replicas, math.prod(shape) // _MIN_SLICE_ELEMENTS, *shape[:1]), 1)
        if mine >= slices:
            continue
        if slices > 1:
            start, stop = (shape[0] * edge // slices for edge in (mine, mine + 1))
            box = Box((offset[0] + start, *offset[1:]), (stop - start, *shape[1:]))
            values = values[start:stop]
        found.append((box, values))
    return found


def _as_boxes(shard: Shard) -> Iterable[tuple[Box, Any]]:
    if isinstance(shard.part, Box):
        yield shard.part, shard.local
        return
    start = 0
    for box in shard.part.boxes():
        stop = start + math.prod(box.shape)
        yield box, shard.local[start:stop].reshape(box.shape)
        start = stop


def count_holders(exchange: Exchange, fingerprints: list[bytes] | None) -> list[int] | None:
    """Return how many ranks have each of these fingerprints, or None if every rank gives None."""
    by_rank = exchange.gather(fingerprints, list[bytes] | None)
    counts = Counter(one for own in by_rank for one in own or ())
    is_needed = any(own is not None for own in by_rank)
    answers = [[counts[one] for one in own or ()] if is_needed else None for own in by_rank]
    return exchange.scatter(answers, list[int] | None)


def cover_of(whole: Piece, boxes: Iterable[Box]) -> Cover:
    return Cover(whole.dtype, whole.shape, sum(map(_checksum, boxes)) % _PRIME)


@lru_cache(maxsize=1 << 12)
def _checksum(box: Box) -> int:
    """Return the sum of a pseudorandom weight for each of a box's elements, without visiting them.

    So the checksums of some boxes add up to that of a tensor only if they hold each element once.
    """

    def total_below(axis: int, index: int) -> int:
        return xxhash.xxh3_64_intdigest(index.to_bytes(8), seed=axis)

    sides = enumerate(zip(box.offset, box.shape, strict=True))
    sums = (total_below(axis, at + side) - total_below(axis, at) for axis, (at, side) in sides)
    return math.prod(sums) % _PRIME


def check_layout(evidence: Sequence[Evidence], members: Sequence[int]) -> None:
    """Raise if the ranks' parts would not make up the tensors that they declare."""
    by_rank = dict(zip(members, evidence, strict=True))
    _check_covers({rank: own.covers for rank, own in by_rank.items()})
    _check_replicas({rank: own.replica_digests for rank, own in by_rank.items()})


def _check_covers(covers: Mapping[int, Mapping[str, Cover]]) -> None:
    first_seen: dict[str, tuple[int, Cover]] = {}
    totals = Counter[str]()
    for rank, own in covers.items():
        for name, cover in own.items():
            other, first = first_seen.setdefault(name, (rank, cover))
            totals[name] += cover.checksum
            if (cover.dtype, cover.shape) != (first.dtype, first.shape):
                raise UnstorableError(
                    f"{name} is {first.dtype} of shape {list(first.shape)} on rank {other}, but "
                    f"{cover.dtype} of shape {list(cover.shape)} on rank {rank}. Every rank must "
                    "declare the same whole tensor."
                )
    for name, (_, (_, shape, _)) in first_seen.items():
        # Several ranks may each store a scalar, such as the step of a weight that they share.
        is_repeated = not shape and totals[name] > 1
        if totals[name] % _PRIME != _checksum(Box((0,) * len(shape), shape)) and not is_repeated:
            raise UnstorableError(
                f"The ranks' shards of {name} overlap or leave a gap, so it could not be restored. "
                "Check that each of its ranks declares it, and with the right offset. If several "
                "hold the same shard, list them in replicas=."
            )


def _check_replicas(digests: Mapping[int, Mapping[str, bytes]]) -> None:
    first_seen: dict[str, tuple[int, bytes]] = {}
    for rank, own in digests.items():
        for name, digest in own.items():
            other, expected = first_seen.setdefault(name, (rank, digest))
            if digest != expected:
                raise UnstorableError(
                    f"{name} should be the same on ranks {other} and {rank}, and is not. Find "
                    "what changes it on one rank alone. If that is meant, save it without its DDP "
                    "wrapper or its declaration, and each rank keeps its own."
                )
