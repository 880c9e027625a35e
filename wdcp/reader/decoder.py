"""Decodes chunks. Each goes through its base and all its deltas while it is in the CPU cache."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from wdcp.codec import chunks
from wdcp.codec.workers import batches
from wdcp.errors import DamagedError
from wdcp.format.dtypes import ITEM_BYTES, Words, word_type, words_per_element
from wdcp.format.limits import MAX_REPLAYED_PIECES
from wdcp.format.part import ChunkRef, Piece, Pieces, is_self_contained
from wdcp.reader.parts import DamagedPartError, OpenPart, PartReader
from wdcp.repository.interface import Range

Read = Callable[[str, Sequence[Range]], bytes]
Payloads = dict[ChunkRef, memoryview]
# The words of one chunk, for each piece that its records decode.
State = dict[Piece, Words]

# It is cheaper to read through a gap this small than to make another request.
_GAP_BYTES = 64 << 10
# A batch ends once it takes this much memory to replay.
_MAX_BATCH_BYTES = 32 << 20


class ChunkChain(NamedTuple):
    """Elements `start` to `stop` of a bundle, and the records to replay for them, oldest first.

    The last record is this bundle's. An earlier one may be of another bundle, which held some of
    the pieces before they were regrouped.
    """

    pieces: Pieces
    start: int
    stop: int
    records: list[ChunkRef]

    @classmethod
    def of_chunk(cls, pieces: Pieces, number: int, size: int, records: list[ChunkRef]) -> Self:
        return cls(pieces, number * size, min((number + 1) * size, pieces[0].elements), records)

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * sum(ITEM_BYTES[piece.dtype] for piece in self.pieces)

    @property
    def replayed_pieces(self) -> set[Piece]:
        return {piece for record in self.records for piece in record.pieces}

    def allocate(
        self, into: Mapping[Piece, Words] | None = None, spans: Mapping[Piece, range] | None = None
    ) -> State:
        """Return memory to replay in. A piece of this bundle uses its array in `into`, if any.

        Those arrays hold whole pieces, or else the elements that `spans` gives.
        """
        placed = {piece: into[piece] for piece in self.pieces if into and piece in into}
        first = spans[self.pieces[0]].start if spans else 0
        views = chunks.cut(tuple(placed), [*placed.values()], self.start - first, self.stop - first)
        others = self.replayed_pieces - placed.keys()
        state = {piece: allocate(piece, self.stop - self.start) for piece in others}
        return state | dict(zip(placed, views, strict=True))


class Held(NamedTuple):
    """The bundles that a caller holds decoded, as of one part. By default it holds none."""

    part: str = ""
    bundles: Collection[Pieces] = ()


_NOTHING = Held()


def allocate(piece: Piece, elements: int) -> Words:
    return np.empty(elements * words_per_element(piece.dtype), word_type(piece.dtype))


def chunk_chains(
    reader: PartReader, part: str, bundles: Iterable[Pieces], held: Held = _NOTHING
) -> Iterator[list[ChunkChain]]:
    """Yield the chain of every chunk of these bundles, in batches that suit one worker.

    Where it can, a chain starts from what is `held`, and so must be replayed on those arrays. A
    chunk that has not changed since then has no records.
    """
    reader.start_opening_chain(part, after=held.part)
    size = reader.open(part).index.chunk_elements
    for batch in batches(bundles, size):
        yield from _within_memory(
            ChunkChain.of_chunk(pieces, number, size, records)
            for pieces, numbers in batch
            for number, records in zip(
                numbers, _trace(reader, part, pieces, numbers, held), strict=True
            )
        )


def _within_memory(chains: Iterable[ChunkChain]) -> Iterator[list[ChunkChain]]:
    """Split a batch if it has regrouped bundles whose earlier members take much memory."""
    batch, nbytes = [], 0
    for chain in chains:
        batch.append(chain)
        nbytes += (chain.stop - chain.start) * sum(
            ITEM_BYTES[p.dtype] for p in chain.replayed_pieces
        )
        if nbytes >= _MAX_BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


def _trace(
    reader: PartReader, name: str, pieces: Pieces, numbers: range, held: Held
) -> list[list[ChunkRef]]:
    """Follow parent links to collect each chunk's records, back to self-contained or held ones."""
    found: list[list[ChunkRef]] = [[] for _ in numbers]
    part, visited = reader.open(name), set(pieces)
    # The bundles to look at in `part`, each with the positions in `numbers` that need it.
    wanted = {pieces: set(range(len(numbers)))}
    while True:
        earlier: dict[Pieces, set[int]] = defaultdict(set)
        for bundle, positions in wanted.items():
            records = part.records(bundle, numbers)
            for at in positions:
                if record := records[at]:
                    found[at].append(record)
                for origin in _origins(reader, part, bundle, record):
                    earlier[origin].add(at)
        # A chain may start from the held arrays of its own pieces only. Those of other pieces are
        # being overwritten by their own chains.
        is_held = (
            part.summary.parent == held.part
            and len(visited) == len(pieces)
            and all(bundle in held.bundles for bundle in earlier)
        )
        if is_held or not (earlier and part.summary.parent):
            return [records[::-1] for records in found]
        visited.update(*earlier)
        if len(visited) > MAX_REPLAYED_PIECES:
            problem = f"{pieces[0].name!r} depends on more than {MAX_REPLAYED_PIECES} pieces"
            raise DamagedPartError.of(name, problem)
        part, wanted = reader.open(part.summary.parent), earlier


def _origins(
    reader: PartReader, part: OpenPart, pieces: Pieces, record: ChunkRef | None
) -> list[Pieces]:
    """Return the parent's bundles that hold the old values which this chunk needs."""
    if record and is_self_contained(record.recipe):
        return []
    parent = reader.open(part.summary.parent) if part.summary.parent else None
    if not parent or parent.index.chunk_elements != part.index.chunk_elements:
        raise part.parent_lacks(pieces[0])
    if pieces in parent.bundles:
        return [pieces]
    if not record:
        raise part.parent_lacks(pieces[0])
    if missing := [piece for piece in record.old_pieces if piece not in parent.bundle_of]:
        raise part.parent_lacks(missing[0])
    return [parent.bundle_of[piece] for piece in record.old_pieces]


def replay(chain: ChunkChain, payloads: Payloads, state: State) -> None:
    """Decode a chunk into `state`. If it comes out wrong, the error names the damaged part."""
    for record in chain.records:
        _apply(record, payloads, state)
    if not _matches(chain.records[-1], state):
        _replay_to_find_damage(chain, payloads, state)


def _replay_to_find_damage(chain: ChunkChain, payloads: Payloads, state: State) -> None:
    """Name the record from which on the chunk is wrong. A delta may overwrite earlier damage."""
    culprits: dict[Piece, ChunkRef | None] = {}
    for record in chain.records:
        _apply(record, payloads, state)
        first = next(filter(None, map(culprits.get, record.old_pieces)), record)
        culprits |= dict.fromkeys(record.pieces, None if _matches(record, state) else first)
    if culprit := culprits[chain.pieces[0]]:
        raise _wrong_bits(culprit)


def by_part(records: Iterable[ChunkRef]) -> dict[str, list[ChunkRef]]:
    found = defaultdict(list)
    for record in records:
        found[record.part].append(record)
    return found


def fetch(read: Read, records: Iterable[ChunkRef]) -> Payloads:
    """Read the bytes of these records, with one request for each part."""
    payloads = {}
    for part, wanted in by_part(records).items():
        wanted.sort(key=lambda record: record.offset)
        ranges, positions = _coalesce(wanted)
        data = memoryview(read(part, ranges))
        for record, at in zip(wanted, positions, strict=True):
            payloads[record] = data[at : at + record.size]
    return payloads


def _coalesce(records: Sequence[ChunkRef]) -> tuple[list[Range], list[int]]:
    """Merge sorted records into ranges. Also return each record's offset in the joined ranges."""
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


def apply_checked(record: ChunkRef, payloads: Payloads, state: State) -> None:
    _apply(record, payloads, state)
    if not _matches(record, state):
        raise _wrong_bits(record)


def _matches(record: ChunkRef, state: State) -> bool:
    return chunks.digest([state[piece] for piece in record.pieces]) == record.digest


def _wrong_bits(record: ChunkRef) -> DamagedPartError:
    name = record.pieces[0].name
    return DamagedPartError.of(record.part, f"a chunk of {name!r} decodes to the wrong bits")


def _apply(record: ChunkRef, payloads: Payloads, state: State) -> None:
    try:
        chunks.decode(record.recipe, payloads[record], [state[piece] for piece in record.pieces])
    except DamagedError as error:
        raise DamagedPartError.of(record.part, str(error)) from error
