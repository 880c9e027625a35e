"""Cuts large transfers into pieces, so that several connections can carry them at once."""

import io
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TypeVar

from wdcp.repository import progress
from wdcp.repository.interface import Range
from wdcp.repository.tasks import Task

T = TypeVar("T")
R = TypeVar("R")

FIRST_PIECE_BYTES = 8 << 20
MAX_IN_FLIGHT = 8
_PIECES_OF_EACH_SIZE = 1000
# A smaller piece of a read is not worth a request of its own.
_MIN_READ_BYTES = 2 << 20
_LONG_SILENCE_SECONDS = 2.0


def growing_sizes(first: int = FIRST_PIECE_BYTES) -> Iterator[int]:
    """Yield the size of each piece of an upload whose length is not known in advance.

    Small pieces need little memory. They grow because stores limit the number of pieces.
    """
    return (first << (number // _PIECES_OF_EACH_SIZE) for number in itertools.count())


def cut(blocks: Iterable[bytes], sizes: Iterator[int]) -> Iterator[bytes]:
    """Regroup blocks into pieces of exactly these sizes. Only the last piece may be shorter."""
    piece, size = io.BytesIO(), next(sizes)
    for block in blocks:
        rest = memoryview(block)
        while rest:
            rest = rest[piece.write(rest[: size - piece.tell()]) :]
            if piece.tell() == size:
                yield piece.getvalue()
                piece, size = io.BytesIO(), next(sizes)
    if piece.tell():
        yield piece.getvalue()


def spread(ranges: Sequence[Range]) -> list[Range]:
    """Cut the large ones of these ranges, so that they can be read over several connections."""
    share = max(-(-sum(size for _, size in ranges) // MAX_IN_FLIGHT), _MIN_READ_BYTES)
    return [
        (offset + start, min(share, size - start))
        for offset, size in ranges
        for start in range(0, size, share)
    ]


class _RequestProgress(progress.Progress):
    """The progress of one request, which also measures the request's longest silence."""

    def __init__(self, call: progress.Progress) -> None:
        super().__init__(call)
        self.longest_silence, self._heard = 0.0, time.monotonic()

    def note(self) -> None:
        now = time.monotonic()
        self.longest_silence, self._heard = max(self.longest_silence, now - self._heard), now
        super().note()


class Sender:
    """Makes requests in parallel, as many at once as the link can take without going silent.

    Bytes that wait in a socket's or a proxy's buffer show no progress. On a slow link, each
    further connection would only lengthen that silence, until it looked like an outage. So the
    number of requests in flight starts at one, and follows how responsive they are.
    """

    def __init__(self) -> None:
        self._width = 1

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return each item's result, in order. No request is still running if this raises."""
        tasks: list[Task[R]] = []
        running: set[Future[R]] = set()
        try:
            for item in items:
                while len(running) >= self._width:
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    for task in ended:
                        task.result()
                own = _RequestProgress(progress.current())
                tasks.append(Task(partial(self._send, request, item, own), "wdcp-send"))
                running.add(tasks[-1])
            return [task.result() for task in tasks]
        finally:
            wait(running)

    def _send(self, request: Callable[[T], R], item: T, own: _RequestProgress) -> R:
        result = own.run(request, item)
        own.note()
        change = -1 if own.longest_silence > _LONG_SILENCE_SECONDS else 1
        self._width = min(max(self._width + change, 1), MAX_IN_FLIGHT)
        return result
