"""Going back to a checkpoint: `load`, `rollback`, and resuming from the newest intact one."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError, ExpiredError, MismatchError, UsageError
from wdcp.format import tree
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.part import Pieces, Stored
from wdcp.replay.contents import Contents, Progress, opened
from wdcp.replay.reader import DamagedPartError, reading
from wdcp.repository.interface import Head
from wdcp.repository.location import Location, StorageOptions
from wdcp.repository.run import DEFAULT_TIMEOUT, Run
from wdcp.training.adapters import active_adapters
from wdcp.training.arguments import as_names, as_step
from wdcp.training.capture import RANDOM_NAME, check_state
from wdcp.training.loading import load_into
from wdcp.training.values import Builder

logger = logging.getLogger("wdcp")


def load(
    url: Location,
    step: int | None = None,
    *,
    only: str | Iterable[str] | None = None,
    into: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Mapping[str, Any]:
    """Return the state saved at `step`, or at the newest step, for evaluation or a warm start.

    `only` names the entries to read. With `into`, the entries that it names are loaded into its
    live objects, and it is returned. Random states are left alone, and nothing falls back.
    """
    step = None if step is None else as_step(step)
    if into is not None:
        check_state(into)
    with (
        Run.open(url, storage_options, timeout) as run,
        Workers() as workers,
        opened(run, step) as contents,
    ):
        names = as_names(only if only is not None else contents.state if into is None else into)
        if missing := [name for name in names if name not in contents.state]:
            raise MismatchError(
                f"Step {contents.checkpoint.step} has no entry {missing[0]!r}. "
                f"It holds {', '.join(map(repr, contents.state))}."
            )
        nodes = {name: contents.state[name] for name in names}
        saved = read_values(
            contents, nodes, workers, allow_pickle=allow_pickle, mark_objects=into is not None
        )
    if into is None:
        return saved
    load_into(into, saved, names, "Leave out what differs, or load it without `into`.")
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
    contents: Contents,
    nodes: Mapping[str, tree.Node],
    workers: Workers,
    *,
    allow_pickle: bool,
    mark_objects: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    arrays = contents.arrays(nodes.values(), workers, progress)
    builder = Builder(
        contents.tensors, arrays, allow_pickle=allow_pickle, mark_objects=mark_objects
    )
    return {name: builder.build(node) for name, node in nodes.items()}


@dataclass(frozen=True)
class Resumed:
    catalog: Catalog
    checkpoint: Checkpoint
    # Where the next base may find the chunks that have not changed.
    chunks: dict[Pieces, list[Stored]]


def resume(
    run: Run,
    workers: Workers,
    state: Mapping[str, Any],
    skip: Collection[str],
    *,
    allow_pickle: bool,
) -> Resumed | None:
    """Load the newest intact checkpoint into `state`. None is a new run."""
    head = run.head()
    if not head.catalog.number:
        return None
    for path, problem in head.damaged.items():
        logger.warning("%s is damaged: %s. Resuming from the commit before it.", path, problem)
    contents, saved = _read_newest_intact(run, workers, skip, allow_pickle)
    if unknown := set(skip) - {*state, *contents.state, RANDOM_NAME}:
        raise UsageError(f"Cannot skip {min(unknown)!r}: neither state nor checkpoint has it.")
    random = saved.pop(RANDOM_NAME, {})
    hint = "Build the state as it was saved, pass resume(skip=[name]), or use a new run."
    load_into(state, saved, [name for name in {**state, **saved} if name not in skip], hint)
    for library, values in random.items():
        active_adapters()[library].set_random_state(values)
    index = contents.reader.open(contents.checkpoint.parts[0]).index
    chunks = contents.decoded if index.chunk_elements == CHUNK_ELEMENTS else {}
    return Resumed(contents.reader.catalog, contents.checkpoint, chunks)


def _read_newest_intact(
    run: Run, workers: Workers, skip: Collection[str], allow_pickle: bool
) -> tuple[Contents, dict[str, Any]]:
    failures: dict[int, DamagedPartError] = {}
    expiries = 0

    def select(head: Head) -> list[Checkpoint]:
        if left := [one for one in head.catalog.timeline if one.id not in failures]:
            return left[-1:]
        raise DamagedError(f"No checkpoint of {run.name} is intact. {[*failures.values()][-1]}")

    while True:
        try:
            with reading(run, select) as reader:
                checkpoint = reader.checkpoints[0]
                contents = Contents(reader, checkpoint)
                nodes = contents.state | {RANDOM_NAME: _usable_random(contents.random)}
                nodes = {name: node for name, node in nodes.items() if name not in skip}
                return contents, read_values(
                    contents, nodes, workers, allow_pickle=allow_pickle, mark_objects=True
                )
        except DamagedPartError as error:
            logger.warning(
                "Cannot resume from step %d, so falling back. %s", checkpoint.step, error
            )
            failures[checkpoint.id] = error
        except ExpiredError:
            if (expiries := expiries + 1) == 3:
                raise


def _usable_random(node: tree.Node) -> tree.Node:
    """The random states of the libraries that this process uses."""
    usable = [pair for pair in tree.entries(node).items() if pair[0] in active_adapters()]
    return ["dict", *(item for pair in usable for item in pair)]
