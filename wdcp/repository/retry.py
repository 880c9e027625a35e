"""Retries transient failures, and abandons calls that make no progress within a timeout."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from wdcp.errors import StorageError, UnavailableError, WdcpError
from wdcp.repository.progress import Progress
from wdcp.repository.tasks import Flag, Task

T = TypeVar("T")

_POLL_SECONDS = 0.1
_LONGEST_PAUSE = 2.0
_WORRYING_SECONDS = 10.0
# Without a limit, a long upload that always fails near its end would be retried for ever.
_MAX_RENEWALS = 3

logger = logging.getLogger("wdcp")


class TryAgainError(UnavailableError):
    """The call cannot go on, but would work if it were made again. This is no outage."""


class Attempt(Progress):
    """One try at a call, which is abandoned after a whole timeout without progress."""

    def __init__(self, since: float, link: Progress) -> None:
        super().__init__(link)
        self.abandoned = False
        self._since = since

    @property
    def last_progress(self) -> float:
        return max(self._since, self.latest)

    def advance(self) -> None:
        if self.abandoned:
            raise StorageError("The call was given up.")
        self.note()

    def watch(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield blocks as they are encoded. Encoding is progress, even if it compiles a kernel."""
        remaining = iter(blocks)
        while True:
            try:
                with self.working():
                    block = next(remaining, None)
            except OSError as error:
                # The store would take this for a failure of its own, and the call be retried.
                raise WdcpError(f"Encoding failed: {error}.") from error
            if block is None:
                return
            # Once the caller has given up, it may overwrite the buffers behind these blocks.
            self.advance()
            yield block


class Retrier:
    def __init__(self, subject: str, timeout: float) -> None:
        self.timeout = timeout
        # True from a call's first failure or long silence until any call succeeds.
        self.degraded = False
        self._subject = subject
        # Concurrent calls share a link, so one that waits behind the others' bytes is not hung.
        self._link = Progress()
        self._cancelled = Flag()
        self._latest: Attempt | None = None

    @property
    def last_progress(self) -> float:
        """The `time.monotonic` at which any call last moved bytes."""
        return self._link.latest

    def call(self, function: Callable[[Attempt], T], *, retry_for: float | None = None) -> T:
        retry_for = self.timeout if retry_for is None else min(retry_for, self.timeout)
        failing_since, pause, cancelled = None, 0.05, self._cancelled
        renewals = _MAX_RENEWALS
        while True:
            # A retry does not restart the timeout, or the total wait could double.
            attempt = Attempt(failing_since or time.monotonic(), self._link)
            try:
                result = self._attempt(function, attempt, cancelled)
            except TryAgainError:
                continue
            except UnavailableError as error:
                if failing_since and renewals and attempt.last_progress > failing_since + retry_for:
                    # The retry made progress for longer than the timeout, so this outage is new.
                    failing_since, renewals = None, renewals - 1
                failing_since = failing_since or attempt.last_progress
                left = failing_since + retry_for - time.monotonic()
                if left > 0 and not cancelled.is_set:
                    self._degrade(f"{error} Trying again for up to {retry_for:g} s.")
                self.degraded = True
                if left <= 0 or cancelled.wait(min(pause, left)):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self.degraded = False
                return result

    def until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Poll until the condition holds. Return False after `seconds`, or else the timeout."""
        start, pause, cancelled = time.monotonic(), 0.0005, self._cancelled
        warned = False
        while not condition():
            waited = time.monotonic() - start
            if waited >= (self.timeout if seconds is None else seconds):
                return False
            # A late rank says nothing about the store, so this does not set `degraded`.
            if waited > _WORRYING_SECONDS and not warned:
                logger.warning("Other ranks have not caught up. Waiting up to %g s.", self.timeout)
                warned = True
            if cancelled.wait(pause := min(2 * pause, _POLL_SECONDS / 4)):
                raise StorageError("The wait for other ranks was cancelled.")
        return True

    def degrade_if_silent(self, seconds: float) -> None:
        """Declare an outage if the call under way has made no progress for `seconds`."""
        attempt = self._latest
        if attempt and not attempt.abandoned and time.monotonic() - attempt.last_progress > seconds:
            self._degrade(f"{self._subject} is not answering. Waiting up to {self.timeout:g} s.")

    def cancel(self) -> None:
        """End all current waits, and all new ones until `renew` is called."""
        self._cancelled.is_set = True

    def renew(self) -> None:
        """Let new calls wait again. Calls that were cancelled stay cancelled."""
        if self._cancelled.is_set:
            self._cancelled = Flag()

    def _degrade(self, message: str) -> None:
        if not self.degraded:
            logger.warning("%s", message)
        self.degraded = True

    def _attempt(self, function: Callable[[Attempt], T], attempt: Attempt, cancelled: Flag) -> T:
        self._latest = attempt
        # A thread stuck in the kernel cannot be interrupted, only abandoned.
        outcome = Task(lambda: attempt.run(function, attempt), "wdcp-call")
        earliest_timeout = time.monotonic() + min(self.timeout, _LONGEST_PAUSE)
        try:
            while not outcome.ends_within(_POLL_SECONDS):
                if cancelled.is_set:
                    raise StorageError(f"The wait for {self._subject} was cancelled.")
                now = time.monotonic()
                silence = now - attempt.last_progress
                if silence > self.timeout and now > earliest_timeout:
                    raise UnavailableError(
                        f"{self._subject} has not answered for {self.timeout:g} s. Check that "
                        "it is up, or allow a longer timeout."
                    )
                if silence > _WORRYING_SECONDS:
                    self._degrade(
                        f"{self._subject} is not answering. Waiting up to {self.timeout:g} s."
                    )
            return outcome.result()
        finally:
            attempt.abandoned = True
