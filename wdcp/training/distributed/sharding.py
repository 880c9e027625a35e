"""Deciding which rank stores which part of a tensor that several ranks hold."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from wdcp.errors import UnstorableError
from wdcp.format.part import Box, Piece
from wdcp.training.adapters.base import Shard, Source, unstorable
from wdcp.training.distributed.coordinator import Exchange

# Smaller slices would cost more in index records than they save in time.
_MIN_SLICE_ELEMENTS = 1 << 16


class PresumedShard(Shard):
    """A shard whose replicas may differ. It is divided only at saves that find them all equal."""


def count_holders(exchange: Exchange, fingerprints: list[bytes] | None) -> list[int] | None:
    """Return how many ranks have each of these fingerprints, or None if every rank gives None."""
    by_rank = exchange.gather(fingerprints, list[bytes] | None)
    counts = Counter(one for own in by_rank for one in own or ())
    is_needed = any(own is not None for own in by_rank)
    answers = [[counts[one] for one in own or ()] if is_needed else None for own in by_rank]
    return exchange.scatter(answers, list[int] | None)


def is_shared(source: Source, shard: Shard, members: set[int]) -> bool:
    """Return whether the saving ranks divide this tensor. If not, this rank stores all of it."""
    if shard.ranks <= members and len(shard.ranks) > 1:
        return True
    if shard.box.shape != source.piece.shape:
        hint = "Give Checkpointer a group that has all of its ranks."
        raise unstorable((source.piece.name,), "sharded over ranks that are not saving", hint)
    return False


def stored_name(name: str, shard: Shard, members: Sequence[int]) -> str:
    """Return a name that is unique, even if two pipeline stages use `name` for two tensors."""
    return name if len(shard.ranks) == len(members) else f"{name}@{min(shard.ranks)}"


def own_slice(source: Source, shard: Shard, name: str, key: str) -> Source | None:
    """Return the rows of its shard that this rank stores, or None if others store all of them.

    The replicas of a shard split it by rows. Tensors with the same `key` are split alike.
    """
    offset, shape, local = shard.box.offset, shard.box.shape, shard.local
    slices = max(min(shard.replicas, math.prod(shape) // _MIN_SLICE_ELEMENTS, *shape[:1]), 1)
    mine = (shard.replica - zlib.crc32(key.encode())) % shard.replicas
    if mine >= slices:
        return None
    if slices > 1:
        start, stop = (shape[0] * edge // slices for edge in (mine, mine + 1))
        offset, shape = (offset[0] + start, *offset[1:]), (stop - start, *shape[1:])
        local = local[start:stop]
    piece = Piece(name, source.piece.dtype, source.piece.shape, Box(offset, shape))
    return source._replace(piece=piece, value=local)


def check_replicas(digests: Sequence[Mapping[str, bytes]], members: Sequence[int]) -> None:
    """Raise if ranks that should hold the same tensor have different digests for it."""
    first_seen: dict[str, tuple[int, bytes]] = {}
    for rank, own in zip(members, digests, strict=True):
        for name, digest in own.items():
            other, expected = first_seen.setdefault(name, (rank, digest))
            if digest != expected:
                raise UnstorableError(
                    f"{name} should be the same on ranks {other} and {rank}, and is not. Find "
                    "what changes it on one rank alone. If that is meant, save the module "
                    "without its DDP wrapper, and each rank keeps its own."
                )
