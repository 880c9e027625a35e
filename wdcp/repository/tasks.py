"""A flag and a background task that are safe to wait on when Ctrl-C arrives.

Ctrl-C can leave the lock of an `Event` or a `Future` held, and the next setter then hangs.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.025


class Flag:
    def __init__(self) -> None:
        self.is_set = False

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
        return self.is_set


class Task(Future[T]):
    """Runs a function in a daemon thread, which the interpreter does not wait for at exit."""

    def __init__(self, function: Callable[[], T], name: str) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._ended, self._running = False, threading.Lock()
        self._running.acquire()
        threading.Thread(target=self._run, args=(function,), name=name, daemon=True).start()

    def ends_within(self, seconds: float) -> bool:
        """Wait for the task. Unlike `Future.result`, this takes no lock that the task needs."""
        return self._ended or self._running.acquire(timeout=seconds) or self._ended

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self.set_result(function())
        except BaseException as error:
            self.set_exception(error)
        finally:
            self._ended = True
            self._running.release()
