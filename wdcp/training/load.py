"""`load`, which reads a checkpoint without a `Checkpointer`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from wdcp.codec.workers import Workers
from wdcp.errors import MismatchError
from wdcp.format import patterns, tree
from wdcp.reader.checkpoint import CheckpointReader, opened
from wdcp.reader.parts import LeaseNeededError
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.url import Location, StorageOptions
from wdcp.training.options import as_names, as_step
from wdcp.training.restore.selection import Filter, fitted_tree, plan_selected
from wdcp.training.restore.unflatten import read_values
from wdcp.training.runs import Step, as_selection
from wdcp.training.save.flatten import check_state

_MISMATCH_HINT = "Leave out what differs, or load it without `into`."


def load(
    url: Location,
    step: Step | None = None,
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

    `step="best"` is the best step by the run's `keep_best`.
    `only` has the dotted names or patterns of what to read. With `into`, the entries that it names
    are loaded into its live objects, and it is returned. Random states and `requires_grad` are
    left alone, and nothing falls back.
    With `exact`, approximate checkpoints do not count. Sharded tensors come back whole, and
    whatever was per rank is that of `rank`.
    """
    selection = as_selection("latest" if step is None else step, exact=exact)
    if into is not None:
        check_state(into)
    rank = as_step(rank, "rank")
    wanted = Filter(()) if only is None else Filter(as_names(only), only=True)
    with Run.open(url, storage_options, timeout) as run, Workers() as workers:
        read = partial(read_state, workers, wanted, into, allow_pickle)
        try:
            with opened(run, selection, rank=rank, optimistic=True) as reader:
                return read(reader)
        except LeaseNeededError:
            with opened(run, selection, rank=rank) as reader:
                return read(reader)


def read_state(
    workers: Workers,
    wanted: Filter,
    into: Mapping[str, Any] | None,
    allow_pickle: bool,
    reader: CheckpointReader,
) -> Mapping[str, Any]:
    """Return what is wanted of an open checkpoint, or load that into live objects."""
    live = into or {}
    reader.unpack(wanted.patterns, workers)
    root = fitted_tree(reader, live)
    if into is not None:  # A wildcard does not reach into entries that `into` lacks.
        named = {*into, *wanted.patterns, *(one.partition(".")[0] for one in wanted.patterns)}
        root = patterns.without(root, {(name,) for name in reader.state.keys() - named})
    missing = [name for name in live if name not in reader.state and not wanted.only]
    if missing := missing or wanted.unmatched(root, {}):
        raise MismatchError(
            f"Step {reader.checkpoint.step} has no entry {missing[0]!r}, and nothing that "
            f"matches it. It holds {', '.join(map(repr, reader.state))}."
        )
    if into is None:
        nodes = tree.entries(patterns.without(root, wanted.omitted(root, {})))
        # Entries that are asked for by name come in the order of asking.
        nodes = {name: nodes[name] for name in wanted.patterns if name in nodes} | nodes
        return read_values(reader, nodes, workers, allow_pickle=allow_pickle)
    plan = plan_selected(
        reader, root, into, wanted, workers, allow_pickle=allow_pickle, hint=_MISMATCH_HINT
    )
    plan.run()
    return into
