"""Finishing the last save of a script that ends without `close()`."""

import atexit
import logging
import os
import sys
import threading
from contextlib import AbstractContextManager

_open: dict[AbstractContextManager[object], int] = {}

logger = logging.getLogger("wdcp")


def close_at_exit(checkpointer: AbstractContextManager[object]) -> None:
    _open[checkpointer] = os.getpid()


def forget(checkpointer: AbstractContextManager[object]) -> None:
    _open.pop(checkpointer, None)


def _close_all() -> None:
    ending = getattr(sys, "last_type", None)
    for checkpointer, owner in list(_open.items()):
        # A forked worker inherits the object, but not the threads that it would wait for.
        if owner == os.getpid():
            try:
                checkpointer.__exit__(ending, None, None)
            except Exception as error:
                logger.error("The last save failed: %s", error)


# By the time that `atexit` runs, thread pools refuse work. This hook runs before theirs does.
getattr(threading, "_register_atexit", atexit.register)(_close_all)
