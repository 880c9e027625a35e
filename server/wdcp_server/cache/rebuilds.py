"""Runs the rebuilds of cached states in the background, one at a time."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from wdcp.codec.workers import Workers
from wdcp_server.cache.pool import Key
from wdcp_server.logs import logger

# A state that cannot be rebuilt, or not kept, must not be read from the store again at every save.
_PAUSE_SECONDS = 300


class Rebuilds:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="wdcp-rebuild")
        # These workers wait for the store, so uploads must not depend on them.
        self._workers = Workers()
        # When each state may be rebuilt again, which is never while its rebuild is pending.
        self._next_allowed: dict[Key, float] = {}
        self._lock, self._closed = threading.Lock(), False

    def request(self, key: Key, rebuild: Callable[[Workers], None]) -> None:
        """Queue a rebuild, unless this state has one pending or has had one lately."""
        with self._lock:
            now = time.monotonic()
            if self._closed or self._next_allowed.get(key, now) > now:
                return
            self._next_allowed = {k: at for k, at in self._next_allowed.items() if at > now}
            self._next_allowed[key] = math.inf
            self._thread.submit(self._run, key, rebuild)

    def close(self) -> None:
        """Drop the queued rebuilds, and end the running one at its next task."""
        with self._lock:
            self._closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        self._thread.shutdown()

    def _run(self, key: Key, rebuild: Callable[[Workers], None]) -> None:
        try:
            rebuild(self._workers)
        except Exception as error:
            if not self._closed:
                logger.warning("Could not rebuild the cache of %r, rank %d: %r", *key, error)
        with self._lock:
            self._next_allowed[key] = time.monotonic() + _PAUSE_SECONDS
