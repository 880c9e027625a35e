"""Tells a waiting client that its call is making progress, by sending it empty messages."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, wait
from functools import partial
from typing import TypeVar

from wdcp.codec.workers import Workers
from wdcp.repository import progress

T = TypeVar("T")
R = TypeVar("R")

_SECONDS = 0.25


def with_heartbeats(replies: Iterator[bytes], threads: Executor) -> Generator[bytes, None, None]:
    """Yield the replies, and heartbeats while the next one is on its way. A hung call has none."""
    call = progress.Progress()
    while True:
        since, reply = time.monotonic(), threads.submit(call.run, next, replies, None)
        try:
            while not wait([reply], _SECONDS).done:
                if call.latest > since:
                    since = time.monotonic()
                    yield b""
            if (data := reply.result()) is None:
                return
        finally:
            # A cancelled call keeps its permits until its work has stopped.
            wait([reply])
            del reply  # With an exception it is in a reference cycle, which holds the upload.
        yield data


class ReportingWorkers(Workers):
    """Workers whose running tasks count as progress for the call that submitted them."""

    def run(self, task: Callable[[T], R], item: T) -> R:
        return super().run(partial(_work, progress.current(), task), item)

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return super().map(partial(_work, progress.current(), task), items)


def _work(call: progress.Progress, task: Callable[[T], R], item: T) -> R:
    with call.working():
        return call.run(task, item)
