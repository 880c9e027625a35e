"""The loop that follows a run: it waits for news, outlasts outages, and ends with the run."""

import logging
import os
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

from wdcp.codec.workers import Workers
from wdcp.errors import UnavailableError
from wdcp.format.names import COMMITS
from wdcp.reader.following.pushed import Pushed
from wdcp.reader.following.replay import Replay
from wdcp.reader.following.source import Request, Source, Status, Update
from wdcp.repository.client import DEFAULT_TIMEOUT, Run
from wdcp.repository.interface import Head, Repository, RepositoryWrapper
from wdcp.repository.stores import local_path
from wdcp.repository.url import Location, StorageOptions
from wdcp.repository.url_hints import guess_mistake

T = TypeVar("T")

# The time between polls is this share of the wait so far, within the limits below.
_POLL_SHARE = 0.1
_SHORTEST_LOCAL_POLL, _SHORTEST_REMOTE_POLL, _LONGEST_POLL = 0.01, 0.2, 2.0

logger = logging.getLogger("wdcp")


def updates(
    url: Location,
    request: Request,
    *,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Generator[Update, None, None]:
    """Yield the newest checkpoint, and then the newest whenever that changes, until the run ends.

    Between two items nothing is leased or read, so a slow caller delays nobody.
    """
    with Run.open(url, storage_options, timeout) as run, Workers() as workers:
        if folder := local_path(run.name):
            run.repository = _WatchedFolder(run.repository, folder)
        with closing(_open_source(run, request, workers)) as source:
            cursor = ""
            while update := _wait(run, partial(source.poll, cursor), reached=bool(cursor)):
                cursor = update.cursor
                yield update


def wait_for_run(run: Run) -> Head:
    """Wait as `updates` does until the run has a checkpoint, and return its head."""

    def poll() -> Head | Status:
        return head if (head := run.head()).catalog.newest else Status.EMPTY

    return _wait(run, poll, reached=False) or run.existing_head()


def _open_source(run: Run, request: Request, workers: Workers) -> Source:
    return (Pushed if run.has_cache else Replay)(run, request, workers)


def _wait(run: Run, poll: Callable[[], T | Status], *, reached: bool) -> T | None:
    """Poll until there is news, or return None once the run is finished.

    An outage may last for ever if the run has been `reached`. Otherwise its address may be wrong,
    so the run's timeout applies.
    """
    started, warned = time.monotonic(), set[str]()
    shortest = _SHORTEST_LOCAL_POLL if local_path(run.name) else _SHORTEST_REMOTE_POLL
    while True:
        polled = time.monotonic()
        try:
            news, reached = poll(), True
        except UnavailableError as error:
            if not reached and time.monotonic() - started >= run.retrier.timeout:
                raise
            if "outage" not in warned:
                logger.warning("%s The follower keeps trying.", error)
            warned.add("outage")
        else:
            if not isinstance(news, Status):
                return news
            if news is Status.FINISHED:
                return None
            if news is Status.EMPTY and "empty" not in warned:
                hint = guess_mistake(run.name) or "The follower waits for one."
                logger.warning("%s has no checkpoint yet. %s", run.name, hint)
                warned.add("empty")
        interval = min(max(_POLL_SHARE * (polled - started), shortest), _LONGEST_POLL)
        time.sleep(max(polled + interval - time.monotonic(), 0))


class _WatchedFolder(RepositoryWrapper):
    """A run in a folder, whose head is read again only when its commit files have changed."""

    def __init__(self, inner: Repository, folder: str) -> None:
        super().__init__(inner)
        self._commits = os.path.join(folder, COMMITS)
        self._last: tuple[set[object], Head] | None = None

    def head(self, *, check_all: bool = False) -> Head:
        stamps, last = self._stamps(), self._last
        if not (stamps and last and last[0] == stamps) or check_all:
            last = self._last = stamps, self._inner.head(check_all=check_all)
        return last[1]

    def _stamps(self) -> set[object]:
        """Identify the commit files. A run that is made again repeats their names."""
        with suppress(OSError), os.scandir(self._commits) as files:
            return {(one.name, one.inode(), one.stat().st_mtime_ns) for one in files}
        return set()
