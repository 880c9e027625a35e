"""Finds the runs under a root, which may be an arbitrary and very large tree."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from wdcp.errors import WdcpError
from wdcp.format.names import COMMITS, FOLDERS, MARKER
from wdcp.history import plan
from wdcp.repository.interface import Found, Head, RunSummary
from wdcp.repository.stores.base import Store
from wdcp.repository.tasks import Task

# Limits on the folders visited that are not runs, and on the entries read from one folder.
MOST_FOLDERS = 2_000
MOST_ENTRIES = 20_000
_BATCH_SIZE = 16

ReadHead = Callable[[Store], Head]


class _Visit(NamedTuple):
    run: RunSummary | None
    folders: list[str]
    complete: bool


def search(root: Store, read_head: ReadHead) -> Iterator[Found]:
    """Search breadth first, and yield a result after each batch of folders."""
    first = _visit(root, read_head, "")
    yield Found([first.run] if first.run else [], unsearched=int(not first.complete))
    waiting, misses = deque(first.folders), 0
    while waiting and misses < MOST_FOLDERS:
        names = [waiting.popleft() for _ in range(min(len(waiting), _BATCH_SIZE))]
        tasks = [Task(partial(_try_visit, root, read_head, one), "wdcp-search") for one in names]
        visits = [task.result() for task in tasks]
        unsearched = 0
        for visit in visits:
            taken = visit.folders[: max(MOST_ENTRIES - len(waiting), 0)]
            waiting += taken
            misses += not visit.run
            unsearched += (not visit.complete) + len(visit.folders) - len(taken)
        yield Found([visit.run for visit in visits if visit.run], unsearched)
    yield Found([], len(waiting))


def _try_visit(root: Store, read_head: ReadHead, name: str) -> _Visit:
    try:
        return _visit(root, read_head, name)
    except OSError:
        return _Visit(None, [], complete=False)


def _visit(root: Store, read_head: ReadHead, name: str) -> _Visit:
    entries = dict(islice(root.entries(name), MOST_ENTRIES + 1))
    run = None
    if MARKER in entries or entries.get(COMMITS):
        try:
            run = summarize(name, read_head(root.within(name)))
        except WdcpError as error:
            # Without the marker, this may be an unrelated folder that has a `commits` in it.
            run = RunSummary(name, problem=str(error)) if MARKER in entries else None
    folders = [
        f"{name}/{child}" if name else child
        for child, is_folder in sorted(entries.items())
        if is_folder and not child.startswith(".") and child not in (*FOLDERS, "lost+found")
    ]
    return _Visit(run, folders, complete=len(entries) <= MOST_ENTRIES)


def summarize(name: str, head: Head) -> RunSummary | None:
    if not (timeline := head.catalog.timeline):
        return None
    return RunSummary(
        name,
        checkpoints=len(timeline),
        step=timeline[-1].step,
        time=timeline[-1].time,
        state_bytes=plan.state_bytes(head.catalog, timeline[-1]),
        stored_bytes=sum(part.size for part in head.catalog.parts.values()),
        problem=" ".join(f"{path} is damaged: {why}." for path, why in head.damaged.items()),
        diverged=bool(timeline[-1].non_finite),
        finished=head.catalog.finished,
    )
