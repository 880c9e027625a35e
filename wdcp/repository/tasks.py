"""Waits that Ctrl-C may land in at any point.

It can leave the lock of an `Event` or a `Future` held, and whoever sets that next waits for ever.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_NAP_SECONDS = 0.025


class Flag:
    def __init__(self) -> None:
        self.is_set = False

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _NAP_SECONDS))
        return self.is_set


class Task(Future[T]):
    """Runs in a new thread, which the interpreter will not wait for at exit."""

    def __init__(self, function: Callable[[], T], name: str) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._ended, self._running = False, threading.Lock()
        self._running.acquire()
        threading.Thread(target=self._run, args=(function,), name=name, daemon=True).start()

    def ends_within(self, seconds: float) -> bool:
        """Unlike the methods of a `Future`, this takes no lock that the task needs to end."""
        return self._ended or self._running.acquire(timeout=seconds) or self._ended

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self.set_result(function())
        except BaseException as error:
            self.set_exception(error)
        finally:
            self._ended = True
            self._running.release()
