"""The catalog: the content of a commit, which lists all of a run's checkpoints and parts."""

from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field, structs

from wdcp.errors import DamagedError
from wdcp.format import limits
from wdcp.format.names import PartName, SaveId
from wdcp.format.records import (
    EMPTY_COMMIT_VERSION,
    FORMAT_VERSION,
    FORWARDED_COMMIT_VERSION,
    Count,
    Digest,
    seal,
    unseal,
    version_of,
)

Metrics = Annotated[dict[str, float], Meta(max_length=limits.MAX_METRICS)]
Best = tuple[str, Literal["min", "max"], Count]


class Settings(Struct, frozen=True):
    window: Annotated[int, Meta(ge=1, le=limits.MAX_STEP)] = 16
    max_replay: Annotated[int, Meta(ge=0, le=limits.MAX_REPLAY)] = 16
    keep_older: Count = 6
    keep_every: Count = 0
    keep_best: Best = ("", "min", 0)


class PartEntry(Struct, frozen=True, array_like=True, gc=False):
    size: Count
    digest: Digest
    state_bytes: Count
    parent: PartName | None = None
    sources: tuple[PartName, ...] = ()


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    """One saved step. Its id is that of the commit that added it."""

    id: Count
    step: Count
    time: Annotated[float, Meta(ge=0, le=1e11)]
    parts: Annotated[tuple[PartName, ...], Meta(min_length=1)]
    metrics: Metrics = {}
    commit_bytes: Count = 0
    pinned: bool = False
    # Set when a rollback abandons it: the number of further saves before it is deleted.
    saves_until_expiry: Count | None = field(default=None, name="grace")
    # The tolerance that it was quantised with, or 0 if it is exact.
    tolerance: Annotated[float, Meta(ge=0, le=limits.MAX_TOLERANCE)] = 0.0
    # The first trained weights and optimizer tensors that hold NaN or infinity. None if the
    # checkpoint was stored without that check.
    non_finite: Annotated[tuple[str, ...], Meta(max_length=limits.MAX_NON_FINITE)] | None = None

    @property
    def finite(self) -> bool | None:
        return None if self.non_finite is None else not self.non_finite

    @property
    def exact(self) -> bool:
        return not self.tolerance

    @property
    def abandoned(self) -> bool:
        return self.saves_until_expiry is not None


class Position(NamedTuple):
    """Identifies the last change that took a run over. The fields are as in `Catalog`."""

    epoch: Count
    last_writer: SaveId | None


class Catalog(Struct, frozen=True):
    """Everything that a run holds as of one commit. The defaults describe an empty run."""

    number: Count = 0
    # The id of the last commit that fenced out other writers, and the writer that made it.
    epoch: Count = field(default=0, name="moved")
    last_writer: SaveId | None = field(default=None, name="mover")
    settings: Settings = Settings()
    checkpoints: tuple[Checkpoint, ...] = ()
    parts: dict[PartName, PartEntry] = {}
    # Identifies the last rollback, so that a late retry of it does not abandon newer saves.
    rollback: SaveId | None = None
    # Training came to its planned end at the newest step.
    finished: bool = False
    # A commit's id is its number plus this, which grows when one commit adds several checkpoints.
    lead: Count = 0

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.last_writer)

    @property
    def timeline(self) -> list[Checkpoint]:
        """The checkpoints that have not been abandoned, oldest first."""
        return [ckpt for ckpt in self.checkpoints if ckpt.saves_until_expiry is None]

    @property
    def newest(self) -> Checkpoint | None:
        """The last checkpoint of the timeline, found without going through all the others."""
        return next((ckpt for ckpt in reversed(self.checkpoints) if not ckpt.abandoned), None)


class Lease(Struct, frozen=True):
    parts: tuple[PartName, ...]


def seal_catalog(catalog: Catalog) -> bytes:
    if catalog.number and not catalog.checkpoints:
        return seal(catalog, EMPTY_COMMIT_VERSION)
    version = FORWARDED_COMMIT_VERSION if catalog.lead else FORMAT_VERSION
    # The fastest ordinary level packs a catalog's names and digests as well as the default does.
    return seal(catalog, version, level=1)


def read_catalog(sealed: bytes) -> Catalog:
    if version_of(sealed) == EMPTY_COMMIT_VERSION:
        empty = unseal(sealed, Catalog, EMPTY_COMMIT_VERSION)
        if empty.checkpoints or empty.parts:
            raise DamagedError("it is marked as empty, but is not")
        return empty
    is_forwarded = version_of(sealed) == FORWARDED_COMMIT_VERSION
    catalog = unseal(sealed, Catalog, FORWARDED_COMMIT_VERSION if is_forwarded else FORMAT_VERSION)
    # Each part must be listed after the parts that it depends on, which rules out cycles.
    seen: set[str] = set()
    for name, part in catalog.parts.items():
        if not seen.issuperset(filter(None, (part.parent, *part.sources))):
            raise DamagedError(f"it lists {name} without the parts that it needs")
        seen.add(name)
    if not all(seen.issuperset(checkpoint.parts) for checkpoint in catalog.checkpoints):
        raise DamagedError("it lists a checkpoint without its parts")
    listed = [part for checkpoint in catalog.checkpoints for part in checkpoint.parts]
    if len(set(listed)) < len(listed):
        raise DamagedError("it lists one part for two ranks or checkpoints")
    if catalog.number and not catalog.newest:
        raise DamagedError("it lists no checkpoint")
    if any(a.id >= b.id for a, b in pairwise(catalog.checkpoints)) or any(
        a.step >= b.step for a, b in pairwise(catalog.timeline)
    ):
        raise DamagedError("its checkpoints are out of order")
    return with_commit_bytes(catalog, len(sealed))


def with_commit_bytes(catalog: Catalog, size: int) -> Catalog:
    """Give the checkpoint that a commit added the commit's size, which it cannot record itself."""
    last = catalog.checkpoints[-1] if catalog.checkpoints else None
    if not last or last.commit_bytes or last.id != catalog.number + catalog.lead:
        return catalog
    last = structs.replace(last, commit_bytes=size)
    return structs.replace(catalog, checkpoints=(*catalog.checkpoints[:-1], last))
