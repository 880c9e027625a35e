"""A copy of the followed tensors, which a server and its followers keep equal by pushes.

`FollowReply` in proto/checkpoints.proto describes the encoding.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, chain
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from wdcp.codec import chunks, differences
from wdcp.codec.differences import CHUNK_ELEMENTS
from wdcp.codec.workers import Span, Workers, batches
from wdcp.errors import DamagedError
from wdcp.format import tree
from wdcp.format.dtypes import ITEM_BYTES, Words
from wdcp.format.part import Piece, Pieces, chunk_count
from wdcp.format.records import Count, Digest, seal, unseal
from wdcp.history.info import CheckpointInfo
from wdcp.reader.decoder import allocate
from wdcp.reader.following.source import Update
from wdcp.repository.interface import Push

R = TypeVar("R")


class _Header(Struct, frozen=True):
    record: CheckpointInfo
    cursor: str
    # The cursor that the push builds on, or "" if it has every tensor whole.
    parent: str
    state: tree.Node
    pieces: Pieces
    # The encoded size of each chunk, and the digest of its new value.
    chunks: list[tuple[Count, Digest]]


class _Chunk(NamedTuple):
    piece: Piece
    number: int

    def within(self, tensors: Mapping[Piece, Words]) -> Words:
        start = self.number * CHUNK_ELEMENTS
        return chunks.cut((self.piece,), [tensors[self.piece]], start, start + CHUNK_ELEMENTS)[0]


class Mirror:
    """A server encodes pushes against its mirror, and a follower applies them to its own.

    A failure while the tensors are being changed leaves the mirror empty.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.update: Update | None = None

    @property
    def cursor(self) -> str:
        return self.update.cursor if self.update else ""

    def difference(self, update: Update) -> Push:
        """Return the push that takes a follower from this mirror's tensors to an update's."""
        return _encode(update, self.cursor, _tensors(self.update), self._workers)

    def whole(self, update: Update) -> Push:
        """Return the push that takes any follower to an update."""
        return _encode(update, "", {}, self._workers)

    def copy(self, update: Update) -> None:
        """Hold a copy of an update, whose own arrays its source will overwrite."""
        new = _tensors(update)
        tensors = _allocated(new, self._take(new))
        for piece, words in tensors.items():
            words[:] = new[piece]
        self.update = update._replace(arrays=_by_name(tensors))

    def apply(self, push: Push) -> None:
        """Decode a push in place, and check the digest of every chunk."""
        cursor, header = self.cursor, read_header(push)
        old = self._take(header.pieces if header.parent else ())
        if header.parent not in ("", cursor):
            raise DamagedError("it builds on another checkpoint")
        tensors, data = _allocated(header.pieces, old), memoryview(push.data)
        ends = accumulate(size for size, _ in header.chunks)
        sent = {
            chunk: (data[end - size : end], digest)
            for chunk, (size, digest), end in zip(
                _chunks(header.pieces), header.chunks, ends, strict=True
            )
        }

        def decode(chunk: _Chunk) -> None:
            words, (encoded, digest) = chunk.within(tensors), sent[chunk]
            if chunk.piece not in old:
                differences.decode_whole(encoded, words)
            elif encoded:
                differences.decode(chunk.piece.dtype, encoded, words)
            if chunks.digest([words]) != digest:
                raise DamagedError(f"the digest of {chunk.piece.name!r} does not match")

        list(_map_chunks(decode, header.pieces, self._workers))
        self.update = Update(header.record, header.cursor, header.state, _by_name(tensors))

    def _take(self, pieces: Iterable[Piece]) -> dict[Piece, Words]:
        """Empty the mirror, and return the words of those pieces that it held."""
        held, self.update = _tensors(self.update), None
        return {piece: held[piece] for piece in pieces if piece in held}


def _encode(update: Update, parent: str, old: Mapping[Piece, Words], workers: Workers) -> Push:
    new = _tensors(update)

    def encode(chunk: _Chunk) -> tuple[bytes, bytes]:
        words = chunk.within(new)
        if chunk.piece not in old:
            encoded = differences.encode_whole(words)
        elif np.array_equal(before := chunk.within(old), words):
            encoded = b""
        else:
            encoded = differences.encode(chunk.piece.dtype, before, words)
        return encoded, chunks.digest([words])

    data, records = bytearray(), []
    for encoded, digest in _map_chunks(encode, new, workers):
        data += encoded
        records.append((len(encoded), digest))
    header = _Header(update.record, update.cursor, parent, update.state, tuple(new), records)
    return Push(seal(header), data)


def read_header(push: Push) -> _Header:
    header = unseal(push.header, _Header)
    tree.check(header.state)
    if (
        any(piece.dtype not in ITEM_BYTES for piece in header.pieces)
        or sum(chunk_count((one,), CHUNK_ELEMENTS) for one in header.pieces) != len(header.chunks)
        or sum(size for size, _ in header.chunks) != len(push.data)
    ):
        raise DamagedError("its header does not describe its data")
    return header


def _chunks(pieces: Iterable[Piece]) -> Iterator[_Chunk]:
    return (_Chunk(one, n) for one in pieces for n in range(chunk_count((one,), CHUNK_ELEMENTS)))


def _map_chunks(
    task: Callable[[_Chunk], R], pieces: Iterable[Piece], workers: Workers
) -> Iterator[R]:
    """Run a task for each chunk on the workers, and yield the results in order."""

    def run(batch: list[Span]) -> list[R]:
        return [task(_Chunk(piece, number)) for (piece,), numbers in batch for number in numbers]

    bundles = ((piece,) for piece in pieces)
    return chain.from_iterable(workers.map(run, batches(bundles, CHUNK_ELEMENTS)))


def _tensors(update: Update | None) -> dict[Piece, Words]:
    return dict(update.arrays.values()) if update else {}


def _allocated(pieces: Iterable[Piece], old: Mapping[Piece, Words]) -> dict[Piece, Words]:
    return {one: old[one] if one in old else allocate(one, one.elements) for one in pieces}


def _by_name(tensors: Mapping[Piece, Words]) -> dict[str, tuple[Piece, Words]]:
    return {piece.name: (piece, words) for piece, words in tensors.items()}
