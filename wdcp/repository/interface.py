"""The repository interface, which folders, buckets and servers all implement."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from wdcp.errors import DamagedError
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.history import plan
from wdcp.history.changes import Change, Trim
from wdcp.history.retention import find_best

LEASE_SECONDS = 300
# The advice for a full run. Only the client knows the user's URL, and puts it into `GC_COMMAND`.
GC_COMMAND = "wdcp gc URL"
HOW_TO_FREE_SPACE = (
    f"`{GC_COMMAND}` deletes what crashes left behind. To keep fewer steps, run "
    f"`{GC_COMMAND} --window 2 --keep-older 0 --drop-abandoned`, with --dry-run for a preview. "
    "Unpin any steps that you no longer need."
)
# An offset and a size.
Range = tuple[int, int]
# A bundle's position in a part's index, and a chunk's position in that bundle.
ChunkId = tuple[int, int]


@dataclass(frozen=True)
class Selection:
    """Chooses a checkpoint by id, by step, or as the best. By default it chooses the newest."""

    step: int | None = None
    id: int | None = None
    # Leave approximate checkpoints out.
    exact: bool = False
    best: bool = False


@dataclass(frozen=True)
class Head:
    """The newest readable commit, and what is wrong with any commits that were not readable."""

    catalog: Catalog
    damaged: Mapping[str, str] = field(default_factory=dict)

    def select(self, wanted: Selection) -> Checkpoint:
        if wanted.id is not None:
            return plan.find_id(self.catalog, wanted.id)
        if wanted.best and not self.damaged:
            return find_best(self.catalog, exact=wanted.exact)
        if self.damaged and (wanted.step is None or wanted.step > self.catalog.timeline[-1].step):
            raise DamagedError(
                f"{next(iter(self.damaged))} is damaged, so the newest step is unknown. Name a "
                f"step: the newest that can be found is {self.catalog.timeline[-1].step}."
            )
        return (plan.find_exact if wanted.exact else plan.find)(self.catalog, wanted.step)


@dataclass(frozen=True)
class RunSummary:
    """Describes a run by its newest checkpoint. An unreadable run has 0 checkpoints."""

    name: str
    checkpoints: int = 0
    step: int = 0
    time: float = 0.0
    state_bytes: int = 0
    stored_bytes: int = 0
    problem: str = ""
    diverged: bool = False
    finished: bool = False


@dataclass(frozen=True)
class Found:
    runs: Sequence[RunSummary]
    # How many folders were skipped, or only partly listed.
    unsearched: int = 0


class Durable(NamedTuple):
    """The newest checkpoint that has reached the store, where saves are staged first."""

    id: int = 0
    step: int | None = None
    # How long it was staged before that.
    delay: float = 0.0

    @classmethod
    def of(cls, stored: Catalog, *, since: float = 0.0) -> Self:
        """Describe the store's newest checkpoint, given the time at which it got there."""
        if not (timeline := stored.timeline):
            return cls()
        return cls(timeline[-1].id, timeline[-1].step, max(since - timeline[-1].time, 0.0))


@dataclass(frozen=True, eq=False)
class Push:
    """The encoded difference between a follower's tensors and those of a later checkpoint."""

    header: bytes
    data: bytearray

    @property
    def nbytes(self) -> int:
        return len(self.header) + len(self.data)


class News(NamedTuple):
    """A server's answer to a follower: the pushes to apply in order, or why there are none."""

    pushes: Sequence[Push] = ()
    empty: bool = False
    finished: bool = False


class Part(Protocol):
    """A part that is encoded as it is iterated."""

    name: str
    # The part that it is a delta against, or None for a base.
    parent_name: str | None
    state_bytes: int

    def __iter__(self) -> Iterator[bytes]: ...


class Repository(Protocol):
    """Stores one run. Any call can safely be repeated after an `UnavailableError`."""

    def head(self, *, check_all: bool = False) -> Head:
        """Read the newest commit, empty for a new run. `check_all` checks the older ones too."""

    def upload(self, part: str, blocks: Iterable[bytes]) -> None:
        """Store a part durably. Nothing refers to it until a commit does."""

    def commit(self, change: Change) -> Catalog:
        """Make a change durable, delete the files that it frees, and return the new catalog."""

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        """Return these ranges of a part, concatenated."""

    def lease(self, parts: Sequence[str]) -> str | None:
        """Protect parts from deletion for `LEASE_SECONDS`. Return None on a read-only store."""

    def release(self, lease: str) -> None: ...

    def sweep(self, *, dry_run: bool, trim: Trim | None = None) -> list[str]:
        """Commit any trim, delete unneeded files, and return their paths within the run."""

    def search(self) -> Iterator[Found]:
        """Yield the runs at and under this location, which need not be a run, in batches."""

    def close(self) -> None: ...


class RepositoryWrapper:
    """Wraps another repository, and forwards to it every call that a subclass does not define."""

    def __init__(self, inner: Repository) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
