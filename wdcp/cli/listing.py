import logging
import math
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
from wdcp.cli.output import count, print_json, print_table, say, size
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.history import plan
from wdcp.repository.run import Run

logger = logging.getLogger("wdcp")


def list_checkpoints(
    url: Url,
    show_all: Annotated[
        bool, typer.Option("--all", help="Include steps that a rollback abandoned.")
    ] = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List a run's checkpoints, oldest first."""
    with Run.open(url, timeout=timeout) as run:
        head = run.existing_head()
    for path, problem in head.damaged.items():
        logger.warning("%s is damaged: %s. This is the run as it was before.", path, problem)
    catalog = head.catalog
    shown = catalog.checkpoints if show_all else catalog.timeline
    if as_json:
        print_json([_facts(catalog, checkpoint) for checkpoint in shown])
        return
    headings = [">Step", "Kind", ">Replay", ">Stored", ">Ratio", "Saved", "Notes"]
    print_table(headings, (_row(catalog, checkpoint) for checkpoint in shown))
    stored = sum(part.size for part in catalog.parts.values())
    state = plan.state_bytes(catalog, catalog.timeline[-1])
    print()
    say(f"{count(len(shown), 'checkpoint')} in {size(stored)}. The state is {size(state)}.")


def _facts(catalog: Catalog, checkpoint: Checkpoint) -> dict[str, Any]:
    replay = plan.replay(catalog, checkpoint)
    return {
        "step": checkpoint.step,
        "id": checkpoint.id,
        "kind": "delta" if replay else "base",
        "replay": replay,
        "exact": checkpoint.exact,
        "tolerance": checkpoint.tolerance,
        "state_bytes": plan.state_bytes(catalog, checkpoint),
        "stored_bytes": plan.stored_bytes(catalog, checkpoint),
        "ranks": len(checkpoint.parts),
        "time": datetime.fromtimestamp(checkpoint.time, UTC).isoformat(timespec="seconds"),
        "pinned": checkpoint.pinned,
        "abandoned": checkpoint.abandoned,
        # JSON has no NaN or infinity.
        "metrics": {
            name: value if math.isfinite(value) else None
            for name, value in checkpoint.metrics.items()
        },
    }


def _row(catalog: Catalog, checkpoint: Checkpoint) -> list[object]:
    facts = _facts(catalog, checkpoint)
    notes = [f"abandoned (id {checkpoint.id})"] if checkpoint.abandoned else []
    notes += [] if checkpoint.exact else [f"approximate ({checkpoint.tolerance:g})"]
    notes += ["pinned"] if checkpoint.pinned else []
    notes += [f"{name}={value:.5g}" for name, value in checkpoint.metrics.items()]
    return [
        *(facts[name] for name in ("step", "kind", "replay")),
        size(facts["stored_bytes"]),
        f"{facts['state_bytes'] / max(facts['stored_bytes'], 1):.1f}x",
        f"{datetime.fromtimestamp(checkpoint.time):%b %d %H:%M:%S}",
        ", ".join(notes),
    ]
