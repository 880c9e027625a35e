"""The content of a commit: everything that the run holds from that commit on."""

from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct, field, structs

from wdcp.errors import DamagedError
from wdcp.format import limits
from wdcp.format.names import PartName, SaveId
from wdcp.format.records import Count, Digest, unseal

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
    """One saved step. Its id is the number of the commit that added it."""

    id: Count
    step: Count
    time: Annotated[float, Meta(ge=0, le=1e11)]
    parts: Annotated[tuple[PartName, ...], Meta(min_length=1)]
    metrics: Metrics = {}
    commit_bytes: Count = 0
    pinned: bool = False
    # Set once a rollback has abandoned it: how many more saves it will outlive.
    saves_until_expiry: Count | None = field(default=None, name="grace")
    # The bound that its trained values were quantised within, or 0 if it is exact.
    tolerance: Annotated[float, Meta(ge=0, le=limits.MAX_TOLERANCE)] = 0.0

    @property
    def exact(self) -> bool:
        return not self.tolerance

    @property
    def abandoned(self) -> bool:
        return self.saves_until_expiry is not None


class Catalog(Struct, frozen=True):
    """Everything that a run holds as of one commit. The default is a new run."""

    number: Count = 0
    # The number of the last commit that was a save or a rollback, and who made it.
    epoch: Count = field(default=0, name="moved")
    last_writer: SaveId | None = field(default=None, name="mover")
    settings: Settings = Settings()
    checkpoints: tuple[Checkpoint, ...] = ()
    parts: dict[PartName, PartEntry] = {}
    # The last rollback, so that a late repeat of it does not abandon what was saved since.
    rollback: SaveId | None = None

    @property
    def timeline(self) -> list[Checkpoint]:
        """The checkpoints that have not been abandoned, oldest first."""
        return [checkpoint for checkpoint in self.checkpoints if not checkpoint.abandoned]


class Lease(Struct, frozen=True):
    parts: tuple[PartName, ...]


def read_catalog(sealed: bytes) -> Catalog:
    catalog = unseal(sealed, Catalog)
    # Parts come after those they need, so no chain can be a loop.
    seen: set[str] = set()
    for name, part in catalog.parts.items():
        if not seen.issuperset(filter(None, (part.parent, *part.sources))):
            raise DamagedError(f"it lists {name} without the parts that it needs")
        seen.add(name)
    if not all(seen.issuperset(checkpoint.parts) for checkpoint in catalog.checkpoints):
        raise DamagedError("it lists a checkpoint without its parts")
    if catalog.number and not catalog.timeline:
        raise DamagedError("it lists no checkpoint")
    if any(a.id >= b.id for a, b in pairwise(catalog.checkpoints)) or any(
        a.step >= b.step for a, b in pairwise(catalog.timeline)
    ):
        raise DamagedError("its checkpoints are out of order")
    # A commit cannot state its own size, so its readers fill that in.
    checkpoints = tuple(
        structs.replace(one, commit_bytes=one.commit_bytes or len(sealed))
        if one.id == catalog.number
        else one
        for one in catalog.checkpoints
    )
    return structs.replace(catalog, checkpoints=checkpoints)
