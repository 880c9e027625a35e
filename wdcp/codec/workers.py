"""The codec's thread pool, and the division of bundles into tasks for it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import NamedTuple, Self, TypeVar

from wdcp.codec.ieee import ieee_mode
from wdcp.errors import UsageError
from wdcp.format.part import Pieces, chunk_count

T = TypeVar("T")
R = TypeVar("R")

_BATCH_BYTES = 6 << 20
_MAX_THREADS = 8


class Span(NamedTuple):
    """A range of consecutive chunks of one bundle."""

    pieces: Pieces
    chunks: range


def batches(bundles: Iterable[Pieces], chunk_elements: int) -> Iterator[list[Span]]:
    """Split large bundles and group small ones, so that each task is a few megabytes of state."""
    batch: list[Span] = []
    room = _BATCH_BYTES
    for pieces in bundles:
        count, first = chunk_count(pieces, chunk_elements), 0
        chunk_bytes = sum(piece.nbytes for piece in pieces) // max(count, 1)
        while first < count:
            stop = min(first + -(-room // chunk_bytes), count)
            batch.append(Span(pieces, range(first, stop)))
            room, first = room - (stop - first) * chunk_bytes, stop
            if room <= 0:
                yield batch
                batch, room = [], _BATCH_BYTES
    if batch:
        yield batch


def default_threads() -> int:
    if setting := os.environ.get("WDCP_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise UsageError(f"WDCP_THREADS must be a whole number from 1 up, not {setting!r}.")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


class Workers:
    """A thread pool in the default floating-point mode. Every kernel must be run through it."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads or default_threads()
        self._pool = futures.ThreadPoolExecutor(self._threads, thread_name_prefix="wdcp-codec")

    def run(self, task: Callable[[T], R], item: T) -> R:
        return self._pool.submit(_in_ieee_mode, task, item).result()

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield results in order, running only a few tasks ahead so that memory stays bounded."""
        pending: deque[futures.Future[R]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(_in_ieee_mode, task, item))
                if len(pending) > 2 * self._threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self, *, wait: bool = True) -> None:
        self._pool.shutdown(wait=wait, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Do not wait after Ctrl-C, since a task may be stuck on a store that does not answer.
        self.close(wait=kind is not KeyboardInterrupt)


def _in_ieee_mode(task: Callable[[T], R], item: T) -> R:
    with ieee_mode():
        return task(item)
