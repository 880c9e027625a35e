"""Going back to a checkpoint: `load` and `rollback`."""

from collections.abc import Iterable, Mapping
from typing import Any

from wdcp.codec.workers import Workers
from wdcp.errors import MismatchError
from wdcp.format import tree
from wdcp.format.part import Box
from wdcp.reader.checkpoint import CheckpointReader, Progress, opened
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.interface import Selection
from wdcp.repository.url import Location, StorageOptions
from wdcp.training.adapters import active_adapters
from wdcp.training.options import as_names, as_step
from wdcp.training.restore.load_plan import plan_load
from wdcp.training.restore.remap_keys import fitted
from wdcp.training.restore.unflatten import Builder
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
        opened(run, Selection(step, exact=exact), rank=as_step(rank, "rank")) as contents,
    ):
        names = as_names(only if only is not None else contents.state if into is None else into)
        if missing := [name for name in names if name not in contents.state]:
            raise MismatchError(
                f"Step {contents.checkpoint.step} has no entry {missing[0]!r}. "
                f"It holds {', '.join(map(repr, contents.state))}."
            )
        nodes = {name: contents.state[name] for name in names}
        saved = read_values(contents, nodes, workers, allow_pickle=allow_pickle, into=into)
    if into is None:
        return saved
    plan_load(into, saved, names, "Leave out what differs, or load it without `into`.")()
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


def read_values(
    contents: CheckpointReader,
    nodes: Mapping[str, tree.Node],
    workers: Workers,
    *,
    allow_pickle: bool,
    into: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """With `into`, the values are made ready to be loaded there, and sharded as it is."""
    if into:
        nodes = {name: fitted(node, into.get(name), (name,)) for name, node in nodes.items()}
    live = {
        name: region
        for entry in nodes.keys() & (into or {}).keys()
        for adapter in active_adapters().values()
        for name, region in adapter.regions((into or {})[entry], (entry,))
    }
    wanted: dict[str, Box | None] = {}
    regions = {}
    for name, stored in (pair for node in nodes.values() for pair in tree.tensors(node)):
        region = live.get(name) or live.get(name.rpartition(".")[0])
        if region and region.shape == contents.tensor(stored).shape:
            regions[stored] = region
        wanted[stored] = regions[stored].box if stored in regions else None
    arrays = contents.arrays(wanted, workers, progress)
    builder = Builder(arrays, regions, allow_pickle=allow_pickle, mark_objects=into is not None)
    return {name: builder.build(node) for name, node in nodes.items()}
