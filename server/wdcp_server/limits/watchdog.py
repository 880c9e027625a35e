"""Cancels calls whose client has stopped sending or reading."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadlines: dict[Callable[[], None], float] = {}
        threading.Thread(target=self._watch, name="wdcp-watchdog", daemon=True).start()

    @contextmanager
    def waiting(self, on_timeout: Callable[[], None]) -> Iterator[None]:
        """Time one wait for the client. Waits for the store are not timed."""
        self._deadlines[on_timeout] = time.monotonic() + self.seconds
        try:
            yield
        finally:
            del self._deadlines[on_timeout]

    def _watch(self) -> None:
        while True:
            time.sleep(min(self.seconds / 4, 1))
            now = time.monotonic()
            for on_timeout, deadline in self._deadlines.copy().items():
                if deadline < now:
                    on_timeout()
