"""Ending calls whose client has stopped sending, or stopped reading."""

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
    def waiting(self, give_up: Callable[[], None]) -> Iterator[None]:
        """Only waits for the client are timed, so a slow store costs no client its call."""
        self._deadlines[give_up] = time.monotonic() + self.seconds
        try:
            yield
        finally:
            del self._deadlines[give_up]

    def _watch(self) -> None:
        while True:
            time.sleep(min(self.seconds / 4, 1))
            now = time.monotonic()
            for give_up, deadline in self._deadlines.copy().items():
                if deadline < now:
                    give_up()
