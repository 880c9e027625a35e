"""Bounded waits: retry what may pass, and walk away from a call that never returns."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from wdcp.errors import StorageError, UnavailableError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_LONGEST_PAUSE = 2.0

logger = logging.getLogger("wdcp")


class Attempt:
    """One try at a call. It is given up once it has made no progress for a whole timeout."""

    def __init__(self, last_progress: float) -> None:
        self.last_progress = last_progress
        self.abandoned = False

    def watch(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            # The caller has moved on, and may be overwriting what these blocks are made from.
            if self.abandoned:
                raise StorageError("The upload was given up.")
            self.last_progress = time.monotonic()
            yield block


class Patience:
    def __init__(self, subject: str, timeout: float) -> None:
        self.timeout = timeout
        # Set from a call's first failure until any call succeeds.
        self.in_trouble = False
        self._subject = subject
        self._cancelled = threading.Event()

    def call(self, function: Callable[[Attempt], T], *, retry_for: float | None = None) -> T:
        retry_for = self.timeout if retry_for is None else min(retry_for, self.timeout)
        failing_since, pause = None, 0.05
        while True:
            # The clock is not wound back for a retry, or the wait could double.
            attempt = Attempt(failing_since or time.monotonic())
            try:
                result = self._attempt(function, attempt)
            except UnavailableError as error:
                failing_since = failing_since or attempt.last_progress
                left = failing_since + retry_for - time.monotonic()
                if not self.in_trouble and left > 0:
                    logger.warning("%s Trying again for up to %g s.", error, retry_for)
                self.in_trouble = True
                if left <= 0 or self._cancelled.wait(min(pause, left)):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self.in_trouble = False
                return result

    def cancel(self) -> None:
        """End every wait, now and from now on."""
        self._cancelled.set()

    def _attempt(self, function: Callable[[Attempt], T], attempt: Attempt) -> T:
        # A thread stuck in the kernel cannot be interrupted, only left behind.
        outcome = in_thread(lambda: function(attempt), "wdcp-call")
        least = time.monotonic() + min(self.timeout, _LONGEST_PAUSE)
        try:
            while not wait([outcome], _POLL_SECONDS).done:
                if self._cancelled.is_set():
                    raise StorageError(f"The wait for {self._subject} was cancelled.")
                if time.monotonic() > max(attempt.last_progress + self.timeout, least):
                    raise UnavailableError(
                        f"{self._subject} has not answered for {self.timeout:g} s. Check that "
                        "it is up, or allow a longer timeout."
                    )
            return outcome.result()
        finally:
            attempt.abandoned = True


def in_thread(function: Callable[[], T], name: str) -> Future[T]:
    """Run in a new thread, which the interpreter will not wait for at exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
