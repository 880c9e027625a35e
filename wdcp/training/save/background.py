"""The one save in flight, and how its failure reaches the caller."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from wdcp.errors import StorageError, UnavailableError, WdcpError
from wdcp.repository.retry import Retrier
from wdcp.repository.tasks import Task

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0

logger = logging.getLogger("wdcp")


class Background:
    """If `lenient`, an outage costs saves and not the job, until someone asks for durability."""

    def __init__(self, retrier: Retrier, *, lenient: bool) -> None:
        self._patience, self._lenient = retrier, lenient
        self._pending: Task[int] | None = None
        # Why the newest save that was asked for is not durable, if nobody has been told yet.
        self._owed: StorageError | None = None

    def start(self, step: int, write: Callable[[], None]) -> Future[int]:
        pending, recorded = None, threading.Event()

        def run() -> int:
            # Ctrl-C can land while this thread starts. A save that nobody knows of must not
            # run, because the next one would overwrite its buffers.
            recorded.wait()
            try:
                if pending:
                    write()
            except WdcpError as error:
                raise type(error)(f"Step {step} was not saved. {error}") from error
            return step

        try:
            pending = self._pending = Task(run, "wdcp-save")
        finally:
            recorded.set()
        self._owed = None
        return pending

    def skip(self, step: int) -> Future[int]:
        self._owed = UnavailableError(f"Step {step} was not saved: the repository is failing.")
        logger.warning("%s", self._owed)
        skipped: Future[int] = Future()
        skipped.set_exception(self._owed)
        return skipped

    def settle(self, *, may_skip: bool) -> bool:
        """Wait for the save in flight. Return False instead if it is better not to."""
        if not (pending := self._pending):
            return True
        seconds = 0.0
        while not pending.ends_within(seconds):
            if may_skip and self._lenient and self._patience.degraded:
                return False
            seconds = _POLL_SECONDS
        self._pending, error = None, pending.exception()
        if self._lenient and isinstance(error, StorageError):
            logger.warning("%s", error)
            self._owed = self._owed or error
        elif error:
            raise error
        return True

    def finish(self) -> None:
        self.settle(may_skip=False)
        owed, self._owed = self._owed, None
        if owed:
            raise owed

    def hurry(self) -> None:
        """After Ctrl-C, give the save in flight a moment, and then give it up."""
        if self._pending:
            self._pending.ends_within(_GRACE_SECONDS)
        self._patience.cancel()
