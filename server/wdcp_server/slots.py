"""Sharing a fixed number of places among clients, so that none can take them all."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from wdcp.errors import UnavailableError


class Slots:
    """A client gets another only while it holds fewer than are free: at most half, if alone."""

    def __init__(self, count: int, of_what: str, *, wait_seconds: float = 0) -> None:
        self.taken = self._waiting = 0
        self._count, self._of_what, self._wait_seconds = count, of_what, wait_seconds
        self._held: Counter[str] = Counter()
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, client: str) -> Iterator[None]:
        with self._changed:
            if not self._wait_for_place(client):
                raise UnavailableError(
                    f"The server is busy: {self.taken} of its {self._count} {self._of_what} are "
                    f"under way, {self._held[client]} of them this client's."
                )
            self._count_in(client, 1)
        try:
            yield
        finally:
            with self._changed:
                self._count_in(client, -1)
                self._changed.notify_all()

    def _wait_for_place(self, client: str) -> bool:
        # Each call that waits takes a thread, so the queue is no longer than the places.
        seconds = self._wait_seconds if self._waiting < self._count else 0
        self._waiting += 1
        try:
            return self._changed.wait_for(
                lambda: self._held[client] < self._count - self.taken, seconds
            )
        finally:
            self._waiting -= 1

    def _count_in(self, client: str, change: int) -> None:
        self.taken += change
        self._held[client] += change
        if not self._held[client]:
            del self._held[client]
