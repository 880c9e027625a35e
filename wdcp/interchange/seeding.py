"""Starting a run from one checkpoint that was made elsewhere."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Workers
from wdcp.errors import ConflictError
from wdcp.format.catalog import Catalog
from wdcp.format.names import SaveId, part_name
from wdcp.history.changes import Save
from wdcp.repository.client import Run


def check_new(run: Run) -> None:
    """Adding to a run would stop its trainer, and push its own steps out of the window."""
    if timeline := run.head().catalog.timeline:
        raise ConflictError(
            f"{run.name} already holds checkpoints, up to step {timeline[-1].step}, and was left "
            "as it is. Name a new run."
        )


def seed(
    run: Run,
    step: int,
    ranks: Iterable[Snapshot],
    workers: Workers,
    *,
    tolerance: float,
    metrics: Mapping[str, float] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Catalog:
    """Store each rank's snapshot as a base. The commit fails if anyone else has saved first."""
    save = SaveId(after=0, writer=secrets.token_hex(8), serial=1)
    numbers = itertools.count()

    def upload(snapshot: Snapshot) -> str:
        names = _names(save, next(numbers))
        return run.upload(lambda: PartEncoder(next(names), snapshot, Parent(), workers)).name

    # Unlike a loop's variable, `map` lets go of each snapshot before the next is made.
    parts = tuple(map(upload, ranks))
    return run.commit(Save(save, step, parts, 0, metrics or {}, settings or {}, tolerance))


def _names(save: SaveId, rank: int) -> Iterator[str]:
    return (part_name(save, rank, attempt) for attempt in itertools.count())
