"""Cancels calls whose client has stopped sending or reading."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadlines: dict[object, tuple[float, Callable[[], None]]] = {}
        threading.Thread(target=self._watch, name="wdcp-watchdog", daemon=True).start()

    @contextmanager
    def waiting(self, on_timeout: Callable[[], None]) -> Iterator[None]:
        """Time one wait for the client. Waits for the store are not timed."""
        wait = object()  # A call can wait to send and to receive at once.
        self._deadlines[wait] = time.monotonic() + self.seconds, on_timeout
        try:
            yield
        finally:
            del self._deadlines[wait]

    def _watch(self) -> None:
        while True:
            time.sleep(min(self.seconds / 4, 1))
            now = time.monotonic()
            for deadline, on_timeout in self._deadlines.copy().values():
                if deadline < now:
                    on_timeout()
