"""Finding the runs under a root, which may be any tree at all."""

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

# Of folders that turn out not to be runs, and of the entries in any one folder.
MOST_FOLDERS = 2_000
MOST_ENTRIES = 20_000
_AT_ONCE = 16

ReadHead = Callable[[Store], Head]


class _Visit(NamedTuple):
    run: RunSummary | None
    folders: list[str]
    whole: bool


def search(root: Store, read_head: ReadHead) -> Iterator[Found]:
    """Look at the nearest folders first, and report after every few."""
    first = _visit(root, read_head, "")
    yield Found([first.run] if first.run else [], unsearched=int(not first.whole))
    waiting, misses = deque(first.folders), 0
    while waiting and misses < MOST_FOLDERS:
        names = [waiting.popleft() for _ in range(min(len(waiting), _AT_ONCE))]
        started = [Task(partial(_try, root, read_head, one), "wdcp-search") for one in names]
        visits = [one.result() for one in started]
        unsearched = 0
        for visit in visits:
            taken = visit.folders[: max(MOST_ENTRIES - len(waiting), 0)]
            waiting += taken
            misses += not visit.run
            unsearched += (not visit.whole) + len(visit.folders) - len(taken)
        yield Found([visit.run for visit in visits if visit.run], unsearched)
    yield Found([], len(waiting))


def _try(root: Store, read_head: ReadHead, name: str) -> _Visit:
    try:
        return _visit(root, read_head, name)
    except OSError:
        return _Visit(None, [], whole=False)


def _visit(root: Store, read_head: ReadHead, name: str) -> _Visit:
    entries = dict(islice(root.entries(name), MOST_ENTRIES + 1))
    run = None
    if MARKER in entries or entries.get(COMMITS):
        try:
            run = _summary(name, read_head(root.within(name)))
        except WdcpError as error:
            # Other people have folders called `commits` too.
            run = RunSummary(name, problem=str(error)) if MARKER in entries else None
    folders = [
        f"{name}/{child}" if name else child
        for child, is_folder in sorted(entries.items())
        if is_folder and not child.startswith(".") and child not in (*FOLDERS, "lost+found")
    ]
    return _Visit(run, folders, whole=len(entries) <= MOST_ENTRIES)


def _summary(name: str, head: Head) -> RunSummary | None:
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
    )
