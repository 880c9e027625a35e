"""`CheckpointInfo`, the public description of a checkpoint."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.history import plan


@dataclass(frozen=True)
class CheckpointInfo:
    """Describes one checkpoint, with the same fields as `wdcp list --json`."""

    step: int
    # Unlike a step, an id is not used again after a rollback.
    id: int
    kind: Literal["base", "delta"]
    # The number of deltas that a restore applies.
    replay: int
    exact: bool
    tolerance: float
    # Whether the trained weights and optimizer state were finite. None if that was not checked.
    finite: bool | None
    state_bytes: int
    stored_bytes: int
    ranks: int
    time: datetime
    pinned: bool
    abandoned: bool
    metrics: dict[str, float] = field(hash=False)


def checkpoint_info(catalog: Catalog, checkpoint: Checkpoint) -> CheckpointInfo:
    replay = plan.replay(catalog, checkpoint)
    return CheckpointInfo(
        step=checkpoint.step,
        id=checkpoint.id,
        kind="delta" if replay else "base",
        replay=replay,
        exact=checkpoint.exact,
        tolerance=checkpoint.tolerance,
        finite=checkpoint.finite,
        state_bytes=plan.state_bytes(catalog, checkpoint),
        stored_bytes=plan.stored_bytes(catalog, checkpoint),
        ranks=len(checkpoint.parts),
        time=datetime.fromtimestamp(checkpoint.time, UTC),
        pinned=checkpoint.pinned,
        abandoned=checkpoint.abandoned,
        metrics=dict(checkpoint.metrics),
    )
