"""Lists, pins and rolls back a run's checkpoints. This needs neither torch nor Numba."""

import logging
from typing import Literal

from wdcp.errors import UsageError
from wdcp.history.info import CheckpointInfo, checkpoint_info
from wdcp.history.plan import find
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.interface import Head, Selection
from wdcp.repository.url import Location, StorageOptions
from wdcp.training.options import as_step

Step = int | Literal["best", "latest"]

logger = logging.getLogger("wdcp")


def checkpoints(
    url: Location,
    *,
    abandoned: bool = False,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[CheckpointInfo]:
    """List a run's checkpoints, oldest first. `abandoned` adds those that a rollback left."""
    with Run.open(url, storage_options, timeout) as run:
        catalog = read_head(run).catalog
    shown = catalog.checkpoints if abandoned else catalog.timeline
    return [checkpoint_info(catalog, checkpoint) for checkpoint in shown]


def pin(
    url: Location,
    step: Step,
    *,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> CheckpointInfo:
    """Keep a step until it is unpinned, and return its record. A trainer may be running."""
    with Run.open(url, storage_options, timeout) as run:
        number = step_number(run, step)
        catalog = run.pin(number)
    return checkpoint_info(catalog, find(catalog, number))


def unpin(
    url: Location,
    step: Step,
    *,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> bool:
    """Release a pin or a milestone. Return True if another rule keeps the step from deletion."""
    with Run.open(url, storage_options, timeout) as run:
        number = step_number(run, step)
        catalog = run.pin(number, pinned=False)
    return any(checkpoint.step == number for checkpoint in catalog.checkpoints)


def rollback(
    url: Location,
    step: Step,
    *,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Make `step` the newest of a run. Do this once, and never from a script that restarts."""
    with Run.open(url, storage_options, timeout) as run:
        run.rollback(step_number(run, step))


def read_head(run: Run) -> Head:
    """Read the newest readable commit, and warn of any newer one that is damaged."""
    head = run.existing_head()
    for path, problem in head.damaged.items():
        logger.warning("%s is damaged: %s. This is the run as it was before.", path, problem)
    return head


def as_selection(step: Step, *, exact: bool = False) -> Selection:
    """Check a step that a caller gave as a number or a word."""
    if not isinstance(step, str):
        return Selection(as_step(step), exact=exact)
    if step not in ("best", "latest"):
        raise UsageError(f'A step must be a whole number, "best" or "latest", not {step!r}.')
    return Selection(exact=exact, best=step == "best")


def step_number(run: Run, step: Step) -> int:
    wanted = as_selection(step)
    return run.existing_head().select(wanted).step if wanted.step is None else wanted.step
