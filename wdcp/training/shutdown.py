"""Finishing a `Checkpointer`'s last save and releasing what it holds, however its life ends."""

import atexit
import concurrent.futures.thread  # noqa: F401 (its hook must be registered before ours)
import logging
import os
import sys
import threading
import weakref
from contextlib import ExitStack

from wdcp.repository.tasks import Task
from wdcp.training.save.saver import AsyncSaver

_open: set["Closer"] = set()

logger = logging.getLogger("wdcp")


class Closer:
    """Flushes `saver` and then runs `cleanup`, once.

    That happens at `close()`, when `owner` is garbage collected, or when the script ends. Neither
    `saver` nor anything in `cleanup` may refer to `owner`, or it would never be collected.
    """

    def __init__(self, owner: object, saver: AsyncSaver) -> None:
        self.saver, self.cleanup, self.closed = saver, ExitStack(), False
        self._lock, self._pid = threading.Lock(), os.getpid()
        weakref.finalize(owner, self._close_in_background).atexit = False
        _open.add(self)

    @property
    def is_forked(self) -> bool:
        """A forked child inherits this object, but not the threads that it would wait for."""
        return os.getpid() != self._pid

    def close(self) -> None:
        """Wait for the last save, and raise if it is not durable."""
        if not self.closed:
            self.closed = True
            with self.cleanup:
                self.saver.flush()

    def close_and_log(self) -> None:
        """Like `close`, for when there is no caller to raise to."""
        with self._lock:  # At the script's end, this waits for a close in the background.
            try:
                self.close()
            except Exception as error:
                logger.error("The last save failed: %s", error)
            _open.discard(self)

    def _close_in_background(self) -> None:
        # Garbage collection can run in any thread, even the one that this would wait for.
        if self.closed or self.is_forked:
            _open.discard(self)
        else:
            Task(self.close_and_log, "wdcp-close")


def _close_all() -> None:
    interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt
    for closer in [each for each in list(_open) if not each.is_forked]:
        try:
            if interrupted:
                closer.saver.cancel_after_grace()
            closer.close_and_log()
        except KeyboardInterrupt:
            logger.error("Interrupted: the last save may not have been stored.")
            interrupted = True


# By the time that `atexit` runs, thread pools refuse new work. This hook runs before they stop.
getattr(threading, "_register_atexit", atexit.register)(_close_all)
