"""Giving each rank its own part of the tensors that ranks hold together."""

import math
import zlib
from collections.abc import Sequence

from wdcp.format.part import Box, Piece
from wdcp.training.adapters.base import Shard, Source, refuse

# Smaller slices would cost more in records than they save in time.
_LEAST_ELEMENTS = 1 << 16


def stored_name(name: str, share: Shard, members: Sequence[int]) -> str:
    """Two pipeline stages may each share a different tensor under one name."""
    return name if len(share.ranks) == len(members) else f"{name}@{min(share.ranks)}"


def is_shared(source: Source, share: Shard, members: set[int]) -> bool:
    """False for a tensor that this rank holds whole, and must store whole."""
    if share.ranks <= members and len(share.ranks) > 1:
        return True
    if share.box.shape != source.piece.shape:
        hint = "Give Checkpointer a group that has all of its ranks."
        raise refuse((source.piece.name,), "sharded over ranks that are not saving", hint)
    return False


def own_slice(source: Source, share: Shard, name: str, key: str) -> Source | None:
    """This rank's rows of its shard, among the ranks with a copy of that. Equal keys cut alike."""
    offset, shape, local = share.box.offset, share.box.shape, share.local
    slices = max(min(share.copies, math.prod(shape) // _LEAST_ELEMENTS, *shape[:1]), 1)
    mine = (share.copy - zlib.crc32(key.encode())) % share.copies
    if mine >= slices:
        return None
    if slices > 1:
        start, stop = (shape[0] * edge // slices for edge in (mine, mine + 1))
        offset, shape = (offset[0] + start, *offset[1:]), (stop - start, *shape[1:])
        local = local[start:stop]
    piece = Piece(name, source.piece.dtype, source.piece.shape, Box(offset, shape))
    return source._replace(piece=piece, value=local)
