"""`load` and `rollback`, which work on a run without a `Checkpointer`."""

from collections.abc import Iterable, Mapping
from typing import Any

from wdcp.codec.workers import Workers
from wdcp.errors import MismatchError
from wdcp.reader.checkpoint import opened
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.interface import Selection
from wdcp.repository.url import Location, StorageOptions
from wdcp.training.options import as_names, as_step
from wdcp.training.restore.load_plan import plan_load
from wdcp.training.restore.unflatten import read_values
from wdcp.training.save.flatten import check_state


def load(
    url: Location,
    step: int | None = None,
    *,
    only: str | Iterable[str] | None = None,
    into: Mapping[str, Any] | None = None,
    exact: bool = False,
    rank: int = 0,
    allow_pickle: bool = False,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Mapping[str, Any]:
    """Return the state saved at `step`, or at the newest step, for evaluation or a warm start.

    `only` names the entries to read. With `into`, the entries that it names are loaded into its
    live objects, and it is returned. Random states are left alone, and nothing falls back.
    With `exact`, approximate checkpoints do not count. Sharded tensors come back whole, and
    whatever was per rank is that of `rank`.
    """
    step = None if step is None else as_step(step)
    if into is not None:
        check_state(into)
    with (
        Run.open(url, storage_options, timeout) as run,
        Workers() as workers,
        opened(run, Selection(step, exact=exact), rank=as_step(rank, "rank")) as reader,
    ):
        names = as_names(only if only is not None else reader.state if into is None else into)
        if missing := [name for name in names if name not in reader.state]:
            raise MismatchError(
                f"Step {reader.checkpoint.step} has no entry {missing[0]!r}. "
                f"It holds {', '.join(map(repr, reader.state))}."
            )
        nodes = {name: reader.state[name] for name in names}
        saved = read_values(reader, nodes, workers, allow_pickle=allow_pickle, into=into)
    if into is None:
        return saved
    plan_load(into, saved, names, "Leave out what differs, or load it without `into`.").run()
    return into


def rollback(
    url: Location,
    step: int,
    *,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Make `step` the newest of a run. Do this once, and never from a script that restarts."""
    with Run.open(url, storage_options, timeout) as run:
        run.rollback(as_step(step))
