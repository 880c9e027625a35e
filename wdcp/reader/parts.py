"""Opens and reads a run's parts, while holding a lease on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from io import BytesIO
from itertools import takewhile
from typing import Self

from wdcp.codec.chunks import check_recipe
from wdcp.errors import DamagedError, ExpiredError
from wdcp.format import tree
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.dtypes import ITEM_BYTES
from wdcp.format.limits import MAX_RECORD_BYTES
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
# Enough to read all parts of a chain of the default length at once.
_IO_THREADS = 20
# Parts that come to no more than this take less time to read than several round trips do.
_SMALL_BYTES = 4 << 20
_SMALL_PART_BYTES = 256 << 10
# A state of this size costs little more to fetch whole from a cache than in part.
_SMALL_STATE_BYTES = 1 << 20
# An index seldom takes more than this many bytes, plus one for every `_STATE_PER_INDEX_BYTE`.
_MIN_TAIL_BYTES = 8 << 10
_STATE_PER_INDEX_BYTE = 16 << 10


class LeaseNeededError(ExpiredError):
    """An optimistic read lost a part to retention, and should be repeated under a lease."""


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

    def decoded_sizes(self) -> dict[ChunkId, int]:
        """Return the number of bytes that each chunk decodes to."""
        size = self.index.chunk_elements
        return {
            (bundle, start // size): min(size, pieces[0].elements - start)
            * sum(ITEM_BYTES[piece.dtype] for piece in pieces)
            for pieces, bundle in self.bundle_numbers.items()
            for start in range(0, pieces[0].elements, size)
        }

    def parent_lacks(self, piece: Piece) -> DamagedPartError:
        return DamagedPartError.of(self.summary.name, f"its parent lacks {piece.name!r}")


class PartReader:
    """Reads the parts of some checkpoints. `reading` makes one, and explains its options."""

    def __init__(
        self,
        run: Run,
        head: Head,
        checkpoints: Sequence[Checkpoint],
        *,
        optimistic: bool = False,
        lease: bool = True,
    ) -> None:
        self.head, self.checkpoints = head, checkpoints
        sizes = plan.needed_sizes(head.catalog, checkpoints)
        self.needed, self._is_small = sorted(sizes), sum(sizes.values()) <= _SMALL_BYTES
        self.skips_lease = not lease or (optimistic and self._is_small)
        self.lease = ReadLease(run, [] if self.skips_lease else self.needed)
        # The threads that wait for the repository, so that the codec's threads need not.
        self.io = ThreadPoolExecutor(_IO_THREADS, thread_name_prefix="wdcp-read")
        # The parts that a server may hold decoded.
        self.may_be_cached = set(self.needed if run.has_cache else ())
        # Set this within a server, whose cache is always cheaper than a replay.
        self.prefers_cache = False
        self._run = run
        self._opened: dict[str, Future[OpenPart]] = {}
        # The last bytes of each part that has been opened.
        self._tails: dict[str, bytes] = {}
        # The decoded chunks of each small state that is being fetched whole from a server's cache.
        self._small_states: dict[str, Future[dict[ChunkId, bytes]]] = {}

    @property
    def catalog(self) -> Catalog:
        return self.head.catalog

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        tail = self._tails.get(part, b"")
        start = self.catalog.parts[part].size - len(tail)
        if all(start <= at <= at + size <= start + len(tail) for at, size in ranges):
            return b"".join([tail[at - start : at - start + size] for at, size in ranges])
        self.lease.keep_alive()
        *others, (at, size) = ranges
        if at < start < at + size <= start + len(tail):  # The last chunks reach into the tail.
            return (
                read_part(self._run, part, [*others, (at, start - at)]) + tail[: at + size - start]
            )
        return read_part(self._run, part, ranges)

    def read_decoded(self, part: str, chunks: Sequence[ChunkId]) -> bytes | None:
        if not self.has_small_state(part):
            return self._read_decoded(part, chunks)
        held = self._small_states[part].result()
        return b"".join([held[one] for one in chunks]) if held else None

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
        self.start_opening([part])
        return self._opened[part].result()

    def start_opening(self, parts: Iterable[str], *, whole: bool = False) -> None:
        """Open these parts in the background, all at once. Only `open` reports a failure.

        With `whole`, a small part's chunks are read by the same request, and kept in memory.
        """
        for part in parts:
            if part not in self._opened:
                self._opened[part] = self.io.submit(self._open, part, whole)

    def start_opening_chain(self, part: str, *, after: str = "") -> None:
        """Open a part and its ancestors, but not the part `after` or any before that."""
        newest_first = reversed(plan.chain(self.catalog, part))
        self.start_opening(takewhile(lambda name: name != after, newest_first))

    def reuse(self, part: OpenPart) -> None:
        """Take a part that an earlier reader opened, so that its index is not read again."""
        opened = Future[OpenPart]()
        opened.set_result(part)
        self._opened.setdefault(part.summary.name, opened)

    def prepare_restore(self, part: str) -> None:
        """Request what restoring a part is going to need, so that its round trips overlap."""
        whole = self._is_small and not self._run.has_cache
        self.start_opening(reversed(plan.chain(self.catalog, part)), whole=whole)
        entry = self.catalog.parts[part]
        if part in self.may_be_cached and entry.parent and entry.state_bytes <= _SMALL_STATE_BYTES:
            self._small_states[part] = self.io.submit(self._read_small_state, part)

    def has_small_state(self, part: str) -> bool:
        """Return whether `read_decoded` answers for this part without another request."""
        return part in self._small_states

    def close(self) -> None:
        self.io.shutdown(wait=False, cancel_futures=True)
        self.lease.release()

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
                raise (LeaseNeededError if self.skips_lease else ExpiredError)(
                    "The checkpoint expired while it was being read. Pin it first, or let the "
                    "reader write to the run, so that it can take a lease."
                ) from None
            raise

    def _open(self, part: str, whole: bool) -> OpenPart:
        """Read a part's summary and index, usually with one request."""
        entry = self.catalog.parts[part]
        guess = _MIN_TAIL_BYTES + entry.state_bytes // _STATE_PER_INDEX_BYTE
        size = min(guess, entry.size, MAX_RECORD_BYTES)
        if whole and entry.size <= _SMALL_PART_BYTES:
            size = entry.size
        self._tails[part] = self._read_range(part, entry.size - size, size)
        summary = self.summary(part)
        if (summary.parent, summary.sources) != (entry.parent, entry.sources):
            raise DamagedPartError.of(part, "it needs other parts than its commit says")
        return OpenPart(summary, self.index(summary))

    def _read_small_state(self, part: str) -> dict[ChunkId, bytes]:
        opened = self.open(part)
        # The size in the commit is only a claim, and a false one must not cause a large read.
        if sum(piece.nbytes for piece in opened.bundle_of) > _SMALL_STATE_BYTES:
            return {}
        sizes = opened.decoded_sizes()
        if not (data := self._read_decoded(part, list(sizes))):
            return {}
        stream = BytesIO(data)
        return {one: stream.read(size) for one, size in sizes.items()}

    def _read_decoded(self, part: str, chunks: Sequence[ChunkId]) -> bytes | None:
        self.lease.keep_alive()
        return self._run.read_decoded(part, self.catalog.parts[part].digest, chunks)

    def _read_range(self, part: str, offset: int, size: int) -> bytes:
        return self.read(part, [(offset, size)])


def read_part(run: Run, part: str, ranges: Sequence[Range]) -> bytes:
    with damage_in(part):
        return run.read(part, ranges)


@contextmanager
def reading(
    run: Run,
    select: Callable[[Head], Sequence[Checkpoint]],
    *,
    check_all: bool = False,
    optimistic: bool = False,
    lease: bool = True,
    head: Head | None = None,
) -> Iterator[PartReader]:
    """Lease the checkpoints that `select` picks. If they expire first, it is called again.

    With `optimistic`, small checkpoints get no lease, which would take longer than reading them.
    Without `lease`, none does. The caller must then be ready for `LeaseNeededError`.
    Give `head` if it has just been read.
    """
    for _ in range(_MAX_ATTEMPTS):
        head = head or run.existing_head(check_all=check_all)
        reader = PartReader(run, head, select(head), optimistic=optimistic, lease=lease)
        reader.lease.keep_alive()
        # A writer that missed our lease committed before we took it, so this check sees its commit.
        if reader.skips_lease or not reader.expired():
            break
        reader.close()
        head = None
    else:
        raise ExpiredError(f"{run.name} drops checkpoints too fast to read. Widen its window.")
    try:
        with reader.detecting_expiry():
            yield reader
    except KeyboardInterrupt:
        run.retrier.cancel()
        raise
    finally:
        reader.close()
