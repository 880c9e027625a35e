"""The codec's thread pool, and the division of bundles into tasks for it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import NamedTuple, Self, TypeVar

from wdcp.codec.cores import default_threads
from wdcp.codec.ieee import ieee_mode
from wdcp.format.part import Pieces, chunk_count

T = TypeVar("T")
R = TypeVar("R")

_BATCH_BYTES = 6 << 20
# A smaller batch is not worth waking another thread for.
_MIN_BATCH_BYTES = 1 << 20
# The most tasks that may wait for a thread or for their result to be taken.
_MAX_WAITING = 8


class Span(NamedTuple):
    """A range of consecutive chunks of one bundle."""

    pieces: Pieces
    chunks: range


def batches(
    bundles: Iterable[Pieces], chunk_elements: int, threads: int = 1
) -> Iterator[list[Span]]:
    """Split large bundles and group small ones, so that each task is a few megabytes of state.

    The tasks are smaller if some of the `threads` would otherwise have none.
    """
    bundles = list(bundles)
    total = sum(piece.nbytes for pieces in bundles for piece in pieces)
    room = batch_bytes = min(max(-(-total // threads), _MIN_BATCH_BYTES), _BATCH_BYTES)
    batch: list[Span] = []
    for pieces in bundles:
        count, first = chunk_count(pieces, chunk_elements), 0
        chunk_bytes = sum(piece.nbytes for piece in pieces) // max(count, 1)
        while first < count:
            stop = min(first + -(-room // chunk_bytes), count)
            batch.append(Span(pieces, range(first, stop)))
            room, first = room - (stop - first) * chunk_bytes, stop
            if room <= 0:
                yield batch
                batch, room = [], batch_bytes
    if batch:
        yield batch


class Workers:
    """A thread pool in the default floating-point mode. Every kernel must be run through it."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or default_threads()
        self._pool = futures.ThreadPoolExecutor(self.threads, thread_name_prefix="wdcp-codec")

    def run(self, task: Callable[[T], R], item: T) -> R:
        return self._pool.submit(_in_ieee_mode, task, item).result()

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield results in order, running only a few tasks ahead so that memory stays bounded."""
        pending: deque[futures.Future[R]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(_in_ieee_mode, task, item))
                if len(pending) > self.threads + min(self.threads, _MAX_WAITING):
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
