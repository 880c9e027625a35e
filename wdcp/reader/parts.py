"""Reading a run's parts, under a lease that keeps retention off them."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from wdcp.codec.chunks import check_recipe
from wdcp.errors import DamagedError, ExpiredError, StorageError
from wdcp.format import tree
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import PARTS
from wdcp.format.part import ChunkRef, Index, Pieces, Summary, read_index, read_summary
from wdcp.history import plan
from wdcp.repository.client import Run
from wdcp.repository.interface import LEASE_SECONDS, ChunkId, Head, Range

_RACES_TO_LOSE = 100


class DamagedPartError(DamagedError):
    def __init__(self, part: str, problem: str) -> None:
        super().__init__(
            f"{PARTS}/{part} is damaged: {problem}. `wdcp verify` finds the newest good step."
        )
        self.part, self.problem = part, problem


@contextmanager
def damage_in(part: str) -> Iterator[None]:
    """Name the file in any damage found within."""
    try:
        yield
    except DamagedPartError:
        raise
    except DamagedError as error:
        raise DamagedPartError(part, str(error)) from error


class OpenPart:
    def __init__(self, summary: Summary, index: Index) -> None:
        self.summary, self.index = summary, index
        self.bundles = {bundle.pieces: bundle.chunks for bundle in index.bundles}
        self.places = {bundle.pieces: place for place, bundle in enumerate(index.bundles)}
        self.may_have_replica = True

    def records(self, pieces: Pieces, numbers: range) -> list[ChunkRef | None]:
        """Where these chunks of a bundle are stored. None is a chunk that did not change."""
        files, recipes = (self.summary.name, *self.summary.sources), self.index.recipes
        chunks = self.bundles[pieces][numbers.start : numbers.stop]
        with damage_in(self.summary.name):
            for recipe in {chunk.recipe for chunk in chunks if chunk}:
                check_recipe(recipes[recipe], pieces)
        return [
            ChunkRef(files[one.source], recipes[one.recipe], one.offset, one.size, one.digest)
            if one
            else None
            for one in chunks
        ]


class PartReader:
    def __init__(self, run: Run, head: Head, checkpoints: Sequence[Checkpoint]) -> None:
        self.head, self.checkpoints = head, checkpoints
        self.needed = sorted(plan.needed_parts(head.catalog, checkpoints))
        self._run = run
        self._opened: dict[str, OpenPart] = {}
        self._lease: str | None = None
        self._renew_at = 0.0
        self._lock = threading.Lock()

    @property
    def catalog(self) -> Catalog:
        return self.head.catalog

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        self.hold()
        return read_part(self._run, part, ranges)

    def read_decoded(self, part: str, chunks: Sequence[ChunkId]) -> bytes | None:
        self.hold()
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
                raise DamagedPartError(part, "it needs other parts than its commit says")
            self._opened[part] = OpenPart(summary, self.index(summary))
        return self._opened[part]

    def hold(self) -> None:
        """Take the lease, or renew it if it is due."""
        with self._lock:
            if time.monotonic() >= self._renew_at:
                self._renew_at = time.monotonic() + LEASE_SECONDS / 3
                # If that fails, the old lease is still good for a while.
                if renewed := self._run.lease(self.needed):
                    self.release()
                    self._lease = renewed

    def release(self) -> None:
        if self._lease:
            with suppress(StorageError):  # It expires anyway.
                self._run.release(self._lease)
            self._lease = None

    def expired(self) -> set[str]:
        """The needed parts that the run has dropped since this reader began."""
        return set(self.needed) - self._run.head().catalog.parts.keys()

    @contextmanager
    def detecting_expiry(self) -> Iterator[None]:
        """A part that retention has deleted is not damaged."""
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
    """Hold the selected checkpoints. If they go first, `select` chooses again."""
    for _ in range(_RACES_TO_LOSE):
        head = run.existing_head(check_all=check_all)
        reader = PartReader(run, head, select(head))
        reader.hold()
        # A deleter that missed our lease had committed before we took it, so we see that here.
        if not reader.expired():
            break
        reader.release()
    else:
        raise ExpiredError(f"{run.name} drops checkpoints too fast to read. Widen its window.")
    try:
        with reader.detecting_expiry():
            yield reader
    except KeyboardInterrupt:
        run.retrier.cancel()
        raise
    finally:
        reader.release()
