"""Encoding a snapshot as the bytes of a part, which are streamed as they are made."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from wdcp.codec import chunks
from wdcp.codec.choice import choose, whole
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.finite import is_finite
from wdcp.codec.planning import Planner, Predictions
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.format.dtypes import Words
from wdcp.format.limits import MAX_REPLAYED_PIECES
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
    chunk_count,
    is_self_contained,
    mark_regrouped,
)
from wdcp.format.records import Hasher, digest_of, seal

# A base that points into an old part keeps all of that part on disk, so it does so only if it
# uses at least this fraction of it.
_MIN_REUSED_FRACTION = 0.05
# For chunks that are smaller than this on average, joining them costs less than a write for each.
_MIN_BLOCK_BYTES = 64 << 10


@dataclass(frozen=True)
class Parent:
    """What one rank knows of the checkpoint that its next save follows. The default is nothing."""

    # Where each chunk is ref, so that one that has not changed need not be written again.
    chunks: dict[Pieces, list[ChunkRef]] = field(default_factory=dict)
    # The older parts that a base may point into, with their sizes.
    sources: dict[str, int] = field(default_factory=dict)
    # The checkpoint's part, and its values for bundles of the next snapshot. With these, the next
    # save can be a delta.
    part: str | None = None
    arrays: dict[Pieces, Arrays] = field(default_factory=dict)
    step: int | None = None
    # How many deltas a restore of it replays.
    depth: int = 0
    # The old words, by member, of bundles that are not in `arrays` because some members have none.
    incomplete: dict[Pieces, dict[int, Words]] = field(default_factory=dict)
    # For each bundle that was regrouped since the base, the pieces that a restore of it decodes.
    replayed: dict[Pieces, frozenset[Piece]] = field(default_factory=dict)

    def without_values(self) -> Self:
        """Return a parent that only a base can follow."""
        return replace(self, part=None, arrays={}, incomplete={}, replayed={})

    def for_bundles(self, bundles: Iterable[Pieces], lost: Set[Piece]) -> Self:
        """Return this parent with its values arranged as the next snapshot's bundles.

        The `lost` pieces have been overwritten, so their old values cannot be used.
        """
        bundle_of = {piece: pieces for pieces in self.arrays for piece in pieces}
        arrays, incomplete, replayed = {}, {}, dict(self.replayed)
        for pieces in bundles:
            if (same := self.arrays.get(pieces)) and lost.isdisjoint(pieces):
                arrays[pieces] = same
                continue
            origins = {p: bundle_of[p] for p in pieces if p in bundle_of and p not in lost}
            if not origins:
                continue
            if not same:
                earlier = (self.replayed.get(origin, origin) for origin in origins.values())
                replayed[pieces] = frozenset(pieces).union(*earlier)
                if len(replayed[pieces]) > MAX_REPLAYED_PIECES:
                    del replayed[pieces]  # A reader would refuse it, so it is stored whole.
                    continue
            words = {pieces.index(p): self.arrays[o].words[o.index(p)] for p, o in origins.items()}
            if len(words) == len(pieces):
                arrays[pieces] = replace(self.arrays[origins[pieces[0]]], words=[*words.values()])
            else:
                incomplete[pieces] = words
        return replace(self, arrays=arrays, incomplete=incomplete, replayed=replayed)

    def old_words(self, pieces: Pieces, new: list[Words]) -> list[Words] | None:
        """Return a bundle's old words, or None. A member that has none gets its `new` words."""
        if held := self.incomplete.get(pieces):
            return [held.get(member, words) for member, words in enumerate(new)]
        return self.arrays[pieces].words if pieces in self.arrays else None


class _Encoded(NamedTuple):
    pieces: Pieces
    number: int
    recipe: Recipe
    digest: bytes
    data: bytes


class PartEncoder:
    """Iterate it to get the part's bytes. After that, `chunks` is the next `Parent.chunks`."""

    def __init__(
        self,
        name: str,
        snapshot: Snapshot,
        parent: Parent,
        workers: Workers,
        planner: Planner | None = None,
    ) -> None:
        self.name, self.parent_name, self.state_bytes = name, parent.part, snapshot.nbytes
        self.chunks: dict[Pieces, list[ChunkRef]] = {}
        # The predictors that may fit each bundle, and the chunks that were written, by number.
        self.predictions = Predictions()
        self.written: dict[Pieces, dict[int, ChunkRef]] = defaultdict(dict)
        # Those of the checked pieces that hold NaN or infinity.
        self.non_finite: set[Piece] = set()
        self.size, self.digest = 0, b""
        self.snapshot, self.parent, self._workers = snapshot, parent, workers
        self._planner, self._hasher = planner or Planner(), Hasher()

    def __iter__(self) -> Iterator[bytes]:
        bundles, parent = self.snapshot.bundles, self.parent
        self.predictions = self._workers.run(
            lambda old: self._planner.predict(old, bundles), self.parent.arrays
        )
        to_read = [
            pieces
            for pieces, arrays in bundles.items()
            if not (arrays.unchanged and parent.part and pieces in parent.chunks)
        ]
        tasks = batches(to_read, CHUNK_ELEMENTS, self._workers.threads)
        for batch in self._workers.map(self._encode_changed, tasks):
            yield from self._append(batch)
        if parent.part is None:
            for batch in self._workers.map(self._encode_all, self._not_worth_pointing_at()):
                yield from self._append(batch)
        self.chunks = {pieces: self._records(pieces) for pieces in bundles}
        tail = self._tail()
        self.size += len(tail)
        yield tail

    def changed(self) -> set[Piece]:
        """Return the pieces that are known to differ from the parent's."""
        return {
            piece
            for pieces, written in self.written.items()
            if (before := self.parent.chunks.get(pieces))
            and any(before[number].digest != record.digest for number, record in written.items())
            for piece in pieces
        }

    def _records(self, pieces: Pieces) -> list[ChunkRef]:
        before = self.parent.chunks.get(pieces, [])
        if not (written := self.written.get(pieces)):
            return before
        return [written.get(n) or before[n] for n in range(chunk_count(pieces, CHUNK_ELEMENTS))]

    def _encode_changed(self, batch: list[Span]) -> list[_Encoded]:
        return [one for span in batch for one in self._encode(span, self.parent.chunks)]

    def _encode_all(self, batch: list[Span]) -> list[_Encoded]:
        return [one for span in batch for one in self._encode(span, {})]

    def _encode(self, span: Span, known: dict[Pieces, list[ChunkRef]]) -> Iterator[_Encoded]:
        pieces, recipe = span.pieces, self.predictions.recipes.get(span.pieces)
        new = self.snapshot.bundles[pieces].words
        old = self.parent.old_words(pieces, new)
        before, changing = known.get(pieces), False
        for number in span.chunks:
            start, stop = number * CHUNK_ELEMENTS, (number + 1) * CHUNK_ELEMENTS
            words = chunks.cut(pieces, new, start, stop)
            old_words = chunks.cut(pieces, old, start, stop) if old else words
            # Whatever reads a chunk first waits for memory. Encoding can compute meanwhile and
            # hashing cannot, so encode first if the previous chunk had changed.
            encoded = chunks.encode(recipe, old_words, words) if recipe and changing else None
            digest = chunks.digest(words)
            changing = not (
                before and before[number].digest == digest and self._can_reuse(before[number])
            )
            if not changing:
                self._check_finite(pieces, words, known_finite=[])
                continue
            if recipe is None:
                rest = start, span.chunks.stop * CHUNK_ELEMENTS
                recipe = choose(
                    self.predictions.terms.get(pieces, ()),
                    chunks.cut(pieces, old, *rest) if old else None,
                    chunks.cut(pieces, new, *rest),
                )
                if held := self.parent.incomplete.get(pieces):
                    recipe = _whole_unless_held(recipe, held, words)
            data, known_finite = encoded or chunks.encode(recipe, old_words, words)
            self._check_finite(pieces, words, known_finite)
            yield _Encoded(pieces, number, recipe, digest, data)

    def _check_finite(self, pieces: Pieces, words: list[Words], known_finite: list[int]) -> None:
        for member in range(self.snapshot.bundles[pieces].checked):
            if member not in known_finite and not is_finite(words[member], pieces[member].dtype):
                self.non_finite.add(pieces[member])

    def _can_reuse(self, ref: ChunkRef) -> bool:
        if self.parent.part:
            return True
        return ref.part in self.parent.sources and is_self_contained(ref.recipe)

    def _not_worth_pointing_at(self) -> Iterator[list[Span]]:
        """Yield the unchanged chunks that a base stores again, so that their old part can go."""
        reused = [
            (pieces, number, ref)
            for pieces in self.snapshot.bundles
            for number, ref in enumerate(self.parent.chunks.get(pieces, ()))
            if number not in self.written.get(pieces, ())
        ]
        used: Counter[str] = Counter()
        for *_, ref in reused:
            used[ref.part] += ref.size
        spans = [
            Span(pieces, range(number, number + 1))
            for pieces, number, ref in reused
            if used[ref.part] < _MIN_REUSED_FRACTION * self.parent.sources[ref.part]
        ]
        return (spans[first : first + 4] for first in range(0, len(spans), 4))

    def _append(self, batch: list[_Encoded]) -> list[bytes]:
        for pieces, number, recipe, digest, data in batch:
            ref = ChunkRef(pieces, self.name, recipe, self.size, len(data), digest)
            self.written[pieces][number] = ref
            self.size += len(data)
        blocks = [one.data for one in batch]
        if len(blocks) * _MIN_BLOCK_BYTES >= sum(map(len, blocks)):
            blocks = [b"".join(blocks)]
        for block in blocks:
            self._hasher.update(block)
        return blocks

    def _tail(self) -> bytes:
        """Return the index and the summary, which end the part."""
        recipes: dict[Recipe, int] = {}
        sources = {self.name: 0}

        def record(ref: ChunkRef) -> Chunk | None:
            if ref.part != self.name and self.parent.part:
                return None
            stored = ref.recipe if ref.pieces in self.parent.chunks else mark_regrouped(ref.recipe)
            recipe = recipes.setdefault(stored, len(recipes))
            source = sources.setdefault(ref.part, len(sources))
            return Chunk(recipe, source, ref.offset, ref.size, ref.digest)

        bundles = [Bundle(pieces, [*map(record, all_)]) for pieces, all_ in self.chunks.items()]
        index = seal(Index(self.snapshot.tree, CHUNK_ELEMENTS, list(recipes), bundles))
        needs_parent = any(None in one.chunks for one in bundles) or not all(
            map(is_self_contained, recipes)
        )
        summary = seal(
            Summary(
                name=self.name,
                parent=self.parent.part if needs_parent else None,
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


def _whole_unless_held(recipe: Recipe, held: Collection[int], words: list[Words]) -> Recipe:
    """Store whole the members that have no old value. Each term must have a single member."""
    return tuple(
        term if term.members[0] in held else whole(words, term.members)[0] for term in recipe
    )
