"""A snapshot into the bytes of a part, streamed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from wdcp.codec import chunks
from wdcp.codec.calibration import predicted_recipes
from wdcp.codec.choice import choose
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.format.part import (
    LENGTH,
    Bundle,
    Chunk,
    Index,
    Pieces,
    Recipe,
    Stored,
    Summary,
    chunk_count,
    stands_alone,
)
from wdcp.format.records import Hasher, digest_of, seal

# Pointing into an old part keeps all of it on disk, so at least this share of it must be of use.
_WORTH_POINTING_AT = 0.05


@dataclass(frozen=True)
class Past:
    """What is known of the last durable part. The default is nothing."""

    chunks: dict[Pieces, list[Stored]] = field(default_factory=dict)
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
    """Iterating gives the part's bytes. After that, `chunks` is the next save's `Past.chunks`."""

    def __init__(self, name: str, snapshot: Snapshot, past: Past, workers: Workers) -> None:
        self.name = name
        self.chunks: dict[Pieces, list[Stored]] = {}
        self._snapshot, self._past, self._workers = snapshot, past, workers
        # A buffer that both saves share has been overwritten, and no longer holds the old value.
        self._old = {
            pieces: old
            for pieces, new in snapshot.bundles.items()
            if (old := past.arrays.get(pieces))
            and not any(a is b for a, b in zip(old.words, new.words, strict=True))
        }
        self._predicted: dict[Pieces, list[Recipe]] = {}
        self._written: dict[tuple[Pieces, int], Stored] = {}
        self._size = 0
        self._hasher = Hasher()

    def __iter__(self) -> Iterator[bytes]:
        bundles = self._snapshot.bundles
        self._predicted = self._workers.run(lambda old: predicted_recipes(old, bundles), self._old)
        for batch in self._workers.map(self._encode_changed, batches(bundles, CHUNK_ELEMENTS)):
            yield self._append(batch)
        if self._past.parent is None:
            for batch in self._workers.map(self._encode_all, self._not_worth_pointing_at()):
                yield self._append(batch)
        self.chunks = {
            pieces: [
                self._written.get((pieces, number)) or self._past.chunks[pieces][number]
                for number in range(chunk_count(pieces, CHUNK_ELEMENTS))
            ]
            for pieces in bundles
        }
        yield self._tail()

    def _encode_changed(self, batch: list[Span]) -> list[_Encoded]:
        return [one for span in batch for one in self._encode(span, self._past.chunks)]

    def _encode_all(self, batch: list[Span]) -> list[_Encoded]:
        return [one for span in batch for one in self._encode(span, {})]

    def _encode(self, span: Span, known: dict[Pieces, list[Stored]]) -> Iterator[_Encoded]:
        pieces, recipe = span.pieces, None
        new, old = self._snapshot.bundles[pieces].words, self._old.get(pieces)
        before = known.get(pieces)
        for number in span.chunks:
            start, stop = number * CHUNK_ELEMENTS, (number + 1) * CHUNK_ELEMENTS
            words = chunks.cut(pieces, new, start, stop)
            digest = chunks.digest(words)
            if before and before[number].digest == digest and self._can_reuse(before[number]):
                continue
            if recipe is None:
                rest = start, span.chunks.stop * CHUNK_ELEMENTS
                recipe = choose(
                    self._predicted.get(pieces, ()),
                    chunks.cut(pieces, old.words, *rest) if old else None,
                    chunks.cut(pieces, new, *rest),
                )
            old_words = chunks.cut(pieces, old.words, start, stop) if old else words
            yield _Encoded(pieces, number, recipe, digest, chunks.encode(recipe, old_words, words))

    def _can_reuse(self, stored: Stored) -> bool:
        if self._past.parent:
            return True
        return stored.part in self._past.sources and stands_alone(stored.recipe)

    def _not_worth_pointing_at(self) -> Iterator[list[Span]]:
        reused = [
            (pieces, number, stored)
            for pieces in self._snapshot.bundles
            for number, stored in enumerate(self._past.chunks.get(pieces, ()))
            if (pieces, number) not in self._written
        ]
        used: Counter[str] = Counter()
        for *_, stored in reused:
            used[stored.part] += stored.size
        spans = [
            Span(pieces, range(number, number + 1))
            for pieces, number, stored in reused
            if used[stored.part] < _WORTH_POINTING_AT * self._past.sources[stored.part]
        ]
        return (spans[first : first + 16] for first in range(0, len(spans), 16))

    def _append(self, batch: list[_Encoded]) -> bytes:
        for pieces, number, recipe, digest, data in batch:
            self._written[pieces, number] = Stored(self.name, recipe, self._size, len(data), digest)
            self._size += len(data)
        block = b"".join([one.data for one in batch])
        self._hasher.update(block)
        return block

    def _tail(self) -> bytes:
        recipes: dict[Recipe, int] = {}
        sources = {self.name: 0}

        def record(stored: Stored) -> Chunk | None:
            if stored.part != self.name and self._past.parent:
                return None
            recipe = recipes.setdefault(stored.recipe, len(recipes))
            source = sources.setdefault(stored.part, len(sources))
            return Chunk(recipe, source, stored.offset, stored.size, stored.digest)

        bundles = [Bundle(pieces, [*map(record, all_)]) for pieces, all_ in self.chunks.items()]
        index = seal(Index(self._snapshot.tree, CHUNK_ELEMENTS, list(recipes), bundles))
        needs_parent = any(None in one.chunks for one in bundles) or not all(
            map(stands_alone, recipes)
        )
        summary = seal(
            Summary(
                name=self.name,
                parent=self._past.parent if needs_parent else None,
                sources=tuple(sources)[1:],
                state_bytes=self._snapshot.nbytes,
                body_size=self._size,
                body_digest=self._hasher.digest(),
                index_size=len(index),
                index_digest=digest_of(index),
            )
        )
        return index + summary + LENGTH.pack(len(summary))
