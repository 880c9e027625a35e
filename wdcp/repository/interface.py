"""What a folder, a bucket and a server all offer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from wdcp.errors import DamagedError
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.history import plan
from wdcp.history.changes import Change
from wdcp.history.retention import find_best

LEASE_SECONDS = 300
# An offset and a size.
Range = tuple[int, int]
# A bundle's place in a part's index, and a chunk's in that bundle.
ChunkId = tuple[int, int]


@dataclass(frozen=True)
class Offer:
    """What a server needs to know ahead, to keep a replica of an upload."""

    parent: str | None
    state_bytes: int
    # The upload is a delta where a base is due, and may be stored only as that base.
    fold: bool = False


@dataclass(frozen=True)
class Receipt:
    replicated: bool = False
    folded: bool = False


@dataclass(frozen=True)
class Selection:
    """The checkpoint with this id, or of this step, or the best, or else the newest."""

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
    """A run under some root, by its newest checkpoint. One that cannot be read has none."""

    name: str
    checkpoints: int = 0
    step: int = 0
    time: float = 0.0
    state_bytes: int = 0
    stored_bytes: int = 0
    problem: str = ""


@dataclass(frozen=True)
class Found:
    runs: Sequence[RunSummary]
    # Folders that were left out, or not read to their end.
    unsearched: int = 0


class Repository(Protocol):
    """One run. Every call can be repeated after an `UnavailableError`."""

    def head(self, *, check_all: bool = False) -> Head:
        """Read the newest commit; with `check_all`, its stand-ins too. A new run is empty."""

    def upload(self, part: str, blocks: Iterable[bytes], offer: Offer | None = None) -> Receipt:
        """Store a part durably. Nothing refers to it until a commit does."""

    def commit(self, change: Change) -> Catalog:
        """Make a change durable, delete what it frees, and return the run as it then stands."""

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        """The bytes of these ranges, joined."""

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        """These chunks of a committed part from a replica, joined, or None if there is none.

        The next save may be overwriting them, so the caller must check their digests.
        """

    def lease(self, parts: Sequence[str]) -> str | None:
        """Keep parts from deletion for `LEASE_SECONDS`. None if the store cannot be written."""

    def release(self, lease: str) -> None: ...

    def sweep(self, *, dry_run: bool) -> list[str]:
        """Delete the files that nothing needs, and return their paths within the run."""

    def search(self) -> Iterator[Found]:
        """The runs here and beneath, a few folders at a time. This need not be a run itself."""

    def close(self) -> None: ...
