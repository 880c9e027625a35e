"""A snapshot into the bytes of a part, streamed."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from wdcp.codec import chunks
from wdcp.codec.calibration import predictions
from wdcp.codec.choice import choose
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.format.part import (
    LENGTH,
    Bundle,
    Chunk,
    ChunkRef,
    Index,
    Piece,
    Pieces,
    Recipe,
    Summary,
    Term,
    chunk_count,
    is_self_contained,
)
from wdcp.format.records import Hasher, digest_of, seal

# Pointing into an old part keeps all of it on disk, so at least this share of it must be of use.
_WORTH_POINTING_AT = 0.05


@dataclass(frozen=True)
class Parent:
    """What is known of the last durable part. The default is nothing."""

    chunks: dict[Pieces, list[ChunkRef]] = field(default_factory=dict)
    # The older parts that a base may point into, with their sizes.
    sources: dict[str, int] = field(default_factory=dict)
    # These two make the next part a delta.
    parent: str | None = None
    arrays: dict[Pieces, Arrays] = field(default_factory=dict)


class _Encoded(NamedTuple):
    pieces: Pieces
    number: int
    recipe: Recipe
    digest: bytes
    data: bytes


class PartEncoder:
    """Iterating gives the part's bytes. After that, `chunks` is the next save's `Parent.chunks`."""

    def __init__(self, name: str, snapshot: Snapshot, past: Parent, workers: Workers) -> None:
        self.name, self.parent_name, self.state_bytes = name, past.parent, snapshot.nbytes
        self.chunks: dict[Pieces, list[ChunkRef]] = {}
        # What the optimizer's step allowed, and what was then stored, by chunk number.
        self.predictions: dict[Pieces, list[Term]] = {}
        self.written: dict[Pieces, dict[int, ChunkRef]] = defaultdict(dict)
        self.size, self.digest = 0, b""
        self.snapshot, self.past, self._workers = snapshot, past, workers
        self._old = snapshot.comparable(past.arrays)
        self._hasher = Hasher()

    def __iter__(self) -> Iterator[bytes]:
        bundles, past = self.snapshot.bundles, self.past
        self.predictions = self._workers.run(lambda old: predictions(old, bundles), self._old)
        to_read = [
            pieces
            for pieces, arrays in bundles.items()
            if not (arrays.unchanged and past.parent and pieces in past.chunks)
        ]
        for batch in self._workers.map(self._encode_changed, batches(to_read, CHUNK_ELEMENTS)):
            yield self._append(batch)
        if past.parent is None:
            for batch in self._workers.map(self._encode_all, self._not_worth_pointing_at()):
                yield self._append(batch)
        self.chunks = {pieces: self._records(pieces) for pieces in bundles}
        tail = self._tail()
        self.size += len(tail)
        yield tail

    def changed(self) -> set[Piece]:
        """The pieces that are known to differ from the last save's."""
        return {
            piece
            for pieces, written in self.written.items()
            if (before := self.past.chunks.get(pieces))
            and any(before[number].digest != record.digest for number, record in written.items())
            for piece in pieces
        }

    def _records(self, pieces: Pieces) -> list[ChunkRef]:
        before = self.past.chunks.get(pieces, [])
        if not (written := self.written.get(pieces)):
            return before
        return [written.get(n) or before[n] for n in range(chunk_count(pieces, CHUNK_ELEMENTS))]

    def _encode_changed(self, batch: list[Span]) -> list[_Encoded]:
        return [one for span in batch for one in self._encode(span, self.past.chunks)]

    def _encode_all(self, batch: list[Span]) -> list[_Encoded]:
        return [one for span in batch for one in self._encode(span, {})]

    def _encode(self, span: Span, known: dict[Pieces, list[ChunkRef]]) -> Iterator[_Encoded]:
        pieces, recipe = span.pieces, None
        new, old = self.snapshot.bundles[pieces].words, self._old.get(pieces)
        before, changing = known.get(pieces), False
        for number in span.chunks:
            start, stop = number * CHUNK_ELEMENTS, (number + 1) * CHUNK_ELEMENTS
            words = chunks.cut(pieces, new, start, stop)
            old_words = chunks.cut(pieces, old.words, start, stop) if old else words
            # Encoding can compute while it waits for memory, which hashing cannot, so it goes
            # first where it is likely to be needed.
            data = chunks.encode(recipe, old_words, words) if recipe and changing else None
            digest = chunks.digest(words)
            changing = not (
                before and before[number].digest == digest and self._can_reuse(before[number])
            )
            if not changing:
                continue
            if recipe is None:
                rest = start, span.chunks.stop * CHUNK_ELEMENTS
                recipe = choose(
                    self.predictions.get(pieces, ()),
                    chunks.cut(pieces, old.words, *rest) if old else None,
                    chunks.cut(pieces, new, *rest),
                )
            yield _Encoded(
                pieces, number, recipe, digest, data or chunks.encode(recipe, old_words, words)
            )

    def _can_reuse(self, stored: ChunkRef) -> bool:
        if self.past.parent:
            return True
        return stored.part in self.past.sources and is_self_contained(stored.recipe)

    def _not_worth_pointing_at(self) -> Iterator[list[Span]]:
        reused = [
            (pieces, number, stored)
            for pieces in self.snapshot.bundles
            for number, stored in enumerate(self.past.chunks.get(pieces, ()))
            if number not in self.written.get(pieces, ())
        ]
        used: Counter[str] = Counter()
        for *_, stored in reused:
            used[stored.part] += stored.size
        spans = [
            Span(pieces, range(number, number + 1))
            for pieces, number, stored in reused
            if used[stored.part] < _WORTH_POINTING_AT * self.past.sources[stored.part]
        ]
        return (spans[first : first + 4] for first in range(0, len(spans), 4))

    def _append(self, batch: list[_Encoded]) -> bytes:
        for pieces, number, recipe, digest, data in batch:
            self.written[pieces][number] = ChunkRef(self.name, recipe, self.size, len(data), digest)
            self.size += len(data)
        block = b"".join([one.data for one in batch])
        self._hasher.update(block)
        return block

    def _tail(self) -> bytes:
        recipes: dict[Recipe, int] = {}
        sources = {self.name: 0}

        def record(stored: ChunkRef) -> Chunk | None:
            if stored.part != self.name and self.past.parent:
                return None
            recipe = recipes.setdefault(stored.recipe, len(recipes))
            source = sources.setdefault(stored.part, len(sources))
            return Chunk(recipe, source, stored.offset, stored.size, stored.digest)

        bundles = [Bundle(pieces, [*map(record, all_)]) for pieces, all_ in self.chunks.items()]
        index = seal(Index(self.snapshot.tree, CHUNK_ELEMENTS, list(recipes), bundles))
        needs_parent = any(None in one.chunks for one in bundles) or not all(
            map(is_self_contained, recipes)
        )
        summary = seal(
            Summary(
                name=self.name,
                parent=self.past.parent if needs_parent else None,
                sources=tuple(sources)[1:],
                state_bytes=self.snapshot.nbytes,
                body_size=self.size,
                body_digest=self._hasher.digest(),
                index_size=len(index),
                index_digest=digest_of(index),
            )
        )
        self.digest = digest_of(summary)
        return index + summary + LENGTH.pack(len(summary))
