"""Finishing the last save of a script that ends without `close()`."""

import atexit
import concurrent.futures.thread  # noqa: F401 (its hook must be registered before ours)
import logging
import sys
import threading
from contextlib import AbstractContextManager

_open: set[AbstractContextManager[object]] = set()

logger = logging.getLogger("wdcp")


def register(checkpointer: AbstractContextManager[object]) -> None:
    _open.add(checkpointer)


def unregister(checkpointer: AbstractContextManager[object]) -> None:
    _open.discard(checkpointer)


def _close_all() -> None:
    ending = getattr(sys, "last_type", None)
    for checkpointer in list(_open):
        try:
            checkpointer.__exit__(ending, None, None)
        except KeyboardInterrupt:
            logger.error("Interrupted: the last save may not have been stored.")
            ending = KeyboardInterrupt
        except SystemExit:
            continue  # It is too late to set the status.
        except Exception as error:
            logger.error("The last save failed: %s", error)


# By the time that `atexit` runs, thread pools refuse new work. This hook runs before they stop.
getattr(threading, "_register_atexit", atexit.register)(_close_all)
