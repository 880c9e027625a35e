"""A semaphore that no single client can exhaust."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from wdcp.errors import UnavailableError


class FairSemaphore:
    """Grants a client a permit only while it holds fewer than are free, so at most half."""

    def __init__(self, count: int, label: str, *, wait_seconds: float = 0) -> None:
        self._waiting = 0
        self._count, self._label, self._wait_seconds = count, label, wait_seconds
        self._held: Counter[str] = Counter()
        self._changed = threading.Condition()

    @property
    def taken(self) -> int:
        return self._held.total()

    @contextmanager
    def acquire(self, client: str) -> Iterator[None]:
        with self._changed:
            if not self._wait_for_permit(client):
                raise UnavailableError(
                    f"The server is busy: {self.taken} of its {self._count} {self._label} are "
                    f"under way, {self._held[client]} of them this client's."
                )
            self._held[client] += 1
        try:
            yield
        finally:
            with self._changed:
                self._held -= Counter([client])  # This also drops a count of zero.
                self._changed.notify_all()

    def _wait_for_permit(self, client: str) -> bool:
        # Each waiting call occupies a thread, so no more may wait than there are permits.
        seconds = self._wait_seconds if self._waiting < self._count else 0
        self._waiting += 1
        try:
            return self._changed.wait_for(
                lambda: self._held[client] < self._count - self.taken, seconds
            )
        finally:
            self._waiting -= 1
