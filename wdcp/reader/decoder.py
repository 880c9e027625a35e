"""Taking one chunk through its base and all its deltas, while it is in the cache."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wdcp.codec import chunks
from wdcp.codec.workers import batches
from wdcp.errors import DamagedError
from wdcp.format.dtypes import ITEM_BYTES, Words, word_type, words_per_element
from wdcp.format.part import ChunkRef, Piece, Pieces, is_self_contained
from wdcp.reader.parts import DamagedPartError, PartReader
from wdcp.repository.interface import Range

Read = Callable[[str, Sequence[Range]], bytes]
Payloads = dict[ChunkRef, memoryview]

# Reading over a gap this small is cheaper than another request.
_GAP_BYTES = 64 << 10


class ChunkChain(NamedTuple):
    """The elements `start` to `stop` of a bundle, and the records that make them, oldest first."""

    pieces: Pieces
    start: int
    stop: int
    records: list[ChunkRef]

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * sum(ITEM_BYTES[piece.dtype] for piece in self.pieces)

    def allocate(self) -> list[Words]:
        return [allocate(piece, self.stop - self.start) for piece in self.pieces]


def allocate(piece: Piece, elements: int) -> Words:
    return np.empty(elements * words_per_element(piece.dtype), word_type(piece.dtype))


def chunk_chains(
    reader: PartReader, part: str, bundles: Iterable[Pieces]
) -> Iterator[list[ChunkChain]]:
    """Plan these bundles of a part, in batches."""
    size = reader.open(part).index.chunk_elements
    for batch in batches(bundles, size):
        yield [
            ChunkChain(pieces, number * size, min((number + 1) * size, pieces[0].elements), records)
            for pieces, numbers in batch
            for number, records in zip(numbers, _trace(reader, part, pieces, numbers), strict=True)
        ]


def _trace(reader: PartReader, name: str, pieces: Pieces, numbers: range) -> list[list[ChunkRef]]:
    found: list[list[ChunkRef]] = [[] for _ in numbers]
    unfinished, part = list(range(len(numbers))), reader.open(name)
    while True:
        records, still = part.records(pieces, numbers), []
        for at in unfinished:
            if record := records[at]:
                found[at].insert(0, record)
            if not (record and is_self_contained(record.recipe)):
                still.append(at)
        if not (unfinished := still):
            return found
        parent = reader.open(part.summary.parent) if part.summary.parent else None
        if not (
            parent
            and pieces in parent.bundles
            and parent.index.chunk_elements == part.index.chunk_elements
        ):
            raise DamagedPartError(part.summary.name, f"its parent lacks {pieces[0].name!r}")
        part = parent


def replayed(read: Read, batch: Sequence[ChunkChain]) -> list[list[Words]]:
    """Each chunk's saved bits, from the store, or an error that names the damaged part."""
    states = [history.allocate() for history in batch]
    # One delta at a time, so that each read reuses the memory of the last.
    for depth in range(max(len(history.records) for history in batch)):
        due = [
            (history.records[depth], state)
            for history, state in zip(batch, states, strict=True)
            if depth < len(history.records)
        ]
        payloads = fetch(read, (record for record, _ in due))
        for record, state in due:
            _apply(record, payloads, state)
    for history, state in zip(batch, states, strict=True):
        if chunks.digest(state) != history.records[-1].digest:
            # Only now is it worth checking every step, to find the first that is wrong.
            for record in history.records:
                apply_checked(history, record, fetch(read, [record]), state)
    return states


def from_replica(
    reader: PartReader, part: str, batch: Sequence[ChunkChain]
) -> list[list[Words]] | None:
    """The same from a server's memory, or None if it does not have exactly those bits."""
    opened = reader.open(part)
    if not opened.may_have_replica:
        return None
    size = opened.index.chunk_elements
    data = reader.read_decoded(
        part, [(opened.places[one.pieces], one.start // size) for one in batch]
    )
    if data and len(data) == sum(history.nbytes for history in batch):
        states = list(_cut(data, batch))
        if [*map(chunks.digest, states)] == [history.records[-1].digest for history in batch]:
            return states
    opened.may_have_replica = False
    return None


def _cut(data: bytes, batch: Sequence[ChunkChain]) -> Iterator[list[Words]]:
    at = 0
    for history in batch:
        state = []
        for piece in history.pieces:
            count = (history.stop - history.start) * words_per_element(piece.dtype)
            state.append(np.frombuffer(data, word_type(piece.dtype), count, at))
            at += state[-1].nbytes
        yield state


def fetch(read: Read, records: Iterable[ChunkRef]) -> Payloads:
    """Read these records, with one request for each part."""
    by_part: dict[str, list[ChunkRef]] = defaultdict(list)
    for record in records:
        by_part[record.part].append(record)
    payloads = {}
    for part, wanted in by_part.items():
        wanted.sort(key=lambda record: record.offset)
        ranges, positions = _coalesce(wanted)
        data = memoryview(read(part, ranges))
        for record, at in zip(wanted, positions, strict=True):
            payloads[record] = data[at : at + record.size]
    return payloads


def _coalesce(records: Sequence[ChunkRef]) -> tuple[list[Range], list[int]]:
    """Ranges that cover these sorted records, and where each record lies once they are joined."""
    ranges: list[Range] = []
    positions, before = [], 0
    for record in records:
        if not ranges or record.offset > sum(ranges[-1]) + _GAP_BYTES:
            before += ranges[-1][1] if ranges else 0
            ranges.append((record.offset, 0))
        start, size = ranges[-1]
        ranges[-1] = start, max(size, record.offset + record.size - start)
        positions.append(before + record.offset - start)
    return ranges, positions


def apply_checked(
    history: ChunkChain, record: ChunkRef, payloads: Payloads, state: Sequence[Words]
) -> None:
    _apply(record, payloads, state)
    if chunks.digest(state) != record.digest:
        name = history.pieces[0].name
        raise DamagedPartError(record.part, f"a chunk of {name!r} decodes to the wrong bits")


def _apply(record: ChunkRef, payloads: Payloads, state: Sequence[Words]) -> None:
    try:
        chunks.decode(record.recipe, payloads[record], state)
    except DamagedError as error:
        raise DamagedPartError(record.part, str(error)) from error
