"""Records when a call last made progress, so that a slow call is not mistaken for a hung one.

Code that moves bytes calls `note`. A client's timeout and a server's heartbeats read the result.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from wdcp.repository.interface import Range

T = TypeVar("T")

# This is the least that one step of a transfer moves, and so the least that counts as progress.
PIECE_BYTES = 256 << 10
_PIECE_SECONDS = 1.0
_MAX_GROWTH = 4


class Progress:
    """The progress of one call. It also counts for `link`, which concurrent calls share."""

    def __init__(self, link: "Progress | None" = None) -> None:
        self._link, self._noted = link, -float("inf")
        self._working_threads: set[int] = set()

    @property
    def latest(self) -> float:
        """The `time.monotonic` of the latest progress."""
        if self._working_threads:
            return time.monotonic()
        return max(self._noted, self._link.latest) if self._link else self._noted

    def note(self) -> None:
        self._noted = time.monotonic()
        if self._link:
            self._link.note()

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function with this as the `current` progress."""
        token = _current.set(self)
        try:
            return function(*arguments)
        finally:
            _current.reset(token)

    @contextmanager
    def working(self, is_working: bool = True) -> Iterator[None]:
        """Count this thread's computing as continuous progress, or with False stop counting it."""
        thread, threads = threading.get_ident(), self._working_threads
        was_working = thread in threads
        (threads.add if is_working else threads.discard)(thread)
        self._noted = time.monotonic()
        try:
            yield
        finally:
            self._noted = time.monotonic()
            (threads.add if was_working else threads.discard)(thread)


_current: ContextVar[Progress] = ContextVar("progress")


def current() -> Progress:
    """Return the running call's progress. A new thread must be given it, with `Progress.run`."""
    return _current.get(None) or Progress()


def note() -> None:
    current().note()


def noting(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, and note each one as progress."""
    for item in items:
        note()
        yield item


class Pacer:
    """Sizes the pieces of a transfer so that each takes about a second.

    Many stores report nothing until a request ends. Small pieces show progress on a slow link,
    and large ones save round trips on a fast link.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def record(self, size: int, seconds: float) -> None:
        """Note a finished piece as progress, and adapt to its speed."""
        note()
        # A short piece that was quick says little, because its time is mostly latency.
        if size >= self.size or seconds > _PIECE_SECONDS:
            growth = min(_PIECE_SECONDS / max(seconds, 1e-9), _MAX_GROWTH)
            self.size = max(int(size * growth), PIECE_BYTES)


def group_ranges(ranges: Iterable[Range], limit: Callable[[], int]) -> Iterator[list[Range]]:
    """Cut and gather ranges into groups, each of at most as many bytes as `limit` then returns."""
    group: list[Range] = []
    room = limit()
    for offset, size in ranges:
        while size:
            taken = min(size, room)
            group.append((offset, taken))
            offset, size, room = offset + taken, size - taken, room - taken
            if not room:
                yield group
                group, room = [], limit()
    if group:
        yield group


def slices(data: bytes | bytearray) -> Iterator[bytes]:
    return (bytes(data[at : at + PIECE_BYTES]) for at in range(0, len(data), PIECE_BYTES))
