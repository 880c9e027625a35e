"""Opens and reads a run's parts, while holding a lease on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Self

from wdcp.codec.chunks import check_recipe
from wdcp.errors import DamagedError, ExpiredError
from wdcp.format import tree
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import PARTS
from wdcp.format.part import (
    ChunkRef,
    Index,
    Piece,
    Pieces,
    Summary,
    read_index,
    read_summary,
    unmarked,
)
from wdcp.history import plan
from wdcp.messages import shorten
from wdcp.reader.leases import ReadLease
from wdcp.repository.client import Run
from wdcp.repository.interface import ChunkId, Head, Range

_MAX_ATTEMPTS = 100


class DamagedPartError(DamagedError):
    """Damage in a known part. Its constructor takes only a message, as pickle and copy expect."""

    part = problem = ""

    @classmethod
    def of(cls, part: str, problem: str) -> Self:
        error = cls(
            f"{PARTS}/{part} is damaged: {problem}. `wdcp verify` finds the newest good step."
        )
        error.part, error.problem = part, shorten(problem)
        return error


@contextmanager
def damage_in(part: str) -> Iterator[None]:
    """Add the part's name to any `DamagedError` that the block raises."""
    try:
        yield
    except DamagedPartError:
        raise
    except DamagedError as error:
        raise DamagedPartError.of(part, str(error)) from error


class OpenPart:
    def __init__(self, summary: Summary, index: Index) -> None:
        self.summary, self.index = summary, index
        self.bundles = {bundle.pieces: bundle.chunks for bundle in index.bundles}
        self.bundle_numbers = {bundle.pieces: number for number, bundle in enumerate(index.bundles)}
        self.may_be_cached = True

    @cached_property
    def bundle_of(self) -> dict[Piece, Pieces]:
        return {piece: pieces for pieces in self.bundles for piece in pieces}

    def records(self, pieces: Pieces, numbers: range) -> list[ChunkRef | None]:
        """Locate these chunks of a bundle. A chunk that is unchanged from the parent is None."""
        files = self.summary.name, *self.summary.sources
        chunks = self.bundles[pieces][numbers.start : numbers.stop]
        used = {chunk.recipe for chunk in chunks if chunk}
        recipes = {number: unmarked(self.index.recipes[number]) for number in used}
        with damage_in(self.summary.name):
            for recipe in recipes.values():
                check_recipe(recipe, pieces)
        return [
            ChunkRef(pieces, files[c.source], recipes[c.recipe], c.offset, c.size, c.digest)
            if c
            else None
            for c in chunks
        ]

    def parent_lacks(self, piece: Piece) -> DamagedPartError:
        return DamagedPartError.of(self.summary.name, f"its parent lacks {piece.name!r}")


class PartReader:
    def __init__(self, run: Run, head: Head, checkpoints: Sequence[Checkpoint]) -> None:
        self.head, self.checkpoints = head, checkpoints
        self.needed = sorted(plan.needed_parts(head.catalog, checkpoints))
        self._run = run
        self._opened: dict[str, OpenPart] = {}
        self.lease = ReadLease(run, self.needed)

    @property
    def catalog(self) -> Catalog:
        return self.head.catalog

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        self.lease.keep_alive()
        return read_part(self._run, part, ranges)

    def read_decoded(self, part: str, chunks: Sequence[ChunkId]) -> bytes | None:
        self.lease.keep_alive()
        return self._run.read_decoded(part, self.catalog.parts[part].digest, chunks)

    def summary(self, part: str) -> Summary:
        entry = self.catalog.parts[part]
        with damage_in(part):
            summary, digest = read_summary(part, entry.size, partial(self._read_range, part))
            if digest != entry.digest:
                raise DamagedError("it is not the file that was committed")
        return summary

    def index(self, summary: Summary) -> Index:
        with damage_in(summary.name):
            index = read_index(summary, partial(self._read_range, summary.name))
            tree.check(index.tree)
        return index

    def open(self, part: str) -> OpenPart:
        if part not in self._opened:
            summary, entry = self.summary(part), self.catalog.parts[part]
            if (summary.parent, summary.sources) != (entry.parent, entry.sources):
                raise DamagedPartError.of(part, "it needs other parts than its commit says")
            self._opened[part] = OpenPart(summary, self.index(summary))
        return self._opened[part]

    def expired(self) -> set[str]:
        """Return the needed parts that retention has dropped since this reader was opened."""
        return set(self.needed) - self._run.head().catalog.parts.keys()

    @contextmanager
    def detecting_expiry(self) -> Iterator[None]:
        """Raise `ExpiredError` instead of reporting damage if retention deleted the part."""
        try:
            yield
        except DamagedPartError as error:
            if error.part in self.expired():
                raise ExpiredError(
                    "The checkpoint expired while it was being read. Pin it first, or let the "
                    "reader write to the run, so that it can take a lease."
                ) from None
            raise

    def _read_range(self, part: str, offset: int, size: int) -> bytes:
        return self.read(part, [(offset, size)])


def read_part(run: Run, part: str, ranges: Sequence[Range]) -> bytes:
    with damage_in(part):
        return run.read(part, ranges)


@contextmanager
def reading(
    run: Run, select: Callable[[Head], Sequence[Checkpoint]], *, check_all: bool = False
) -> Iterator[PartReader]:
    """Lease the checkpoints that `select` picks. If they expire first, it is called again."""
    for _ in range(_MAX_ATTEMPTS):
        head = run.existing_head(check_all=check_all)
        reader = PartReader(run, head, select(head))
        reader.lease.keep_alive()
        # A writer that missed our lease committed before we took it, so this check sees its commit.
        if not reader.expired():
            break
        reader.lease.release()
    else:
        raise ExpiredError(f"{run.name} drops checkpoints too fast to read. Widen its window.")
    try:
        with reader.detecting_expiry():
            yield reader
    except KeyboardInterrupt:
        run.retrier.cancel()
        raise
    finally:
        reader.lease.release()
