"""The lease that stops garbage collection from deleting parts while they are being read."""

import math
import threading
import time
from contextlib import suppress

from wdcp.errors import LimitError, StorageError
from wdcp.repository.client import Run
from wdcp.repository.interface import LEASE_SECONDS


class ReadLease:
    def __init__(self, run: Run, parts: list[str]) -> None:
        self._run, self._parts = run, parts
        self._name: str | None = None
        self._renew_at = 0.0 if parts else math.inf
        self._lock = threading.Lock()

    def keep_alive(self) -> None:
        """Take the lease, or renew it if a third of its time has passed."""
        # A lease only guards against retention, so a reader that is refused one reads without it.
        with self._lock, suppress(LimitError):
            if time.monotonic() >= self._renew_at:
                self._renew_at = time.monotonic() + LEASE_SECONDS / 3
                # If the renewal fails, the old lease is kept, since it has time left.
                if renewed := self._run.lease(self._parts):
                    self._release_current()
                    self._name = renewed

    def release(self) -> None:
        """End the lease for good, so that a read which is still under way does not renew it."""
        with self._lock:
            self._renew_at = math.inf
            self._release_current()

    def _release_current(self) -> None:
        if self._name:
            with suppress(StorageError):  # A lease that is left behind expires by itself.
                self._run.release(self._name)
            self._name = None
