"""Data loader workers that outlive a signal to the whole job, so that the step can finish.

A worker starts with the signals blocked. A `worker_init_fn` alone would be too late: a spawned
worker has by then spent seconds on imports.
"""

import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import context, resource_tracker
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Semaphore
from typing import Any, TypeVar

from wdcp.training.loop.preemption import caught_signals

T = TypeVar("T")

# Workers may start before the loop has named its signals, so the usual ones are always blocked.
_USUAL_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PARENT_CHECK_SECONDS = 1.0
_EXIT_SECONDS = 5.0


def protect_workers(loader: T) -> T:
    """Make a `DataLoader`'s workers ignore preemption signals, and return the loader.

    Call this before iterating. The workers still exit when the loader shuts them down, or when
    their parent dies. Anything that has no worker processes is returned as it is.
    """
    inner: Any = getattr(loader, "base_dataloader", loader)  # Accelerate wraps the real loader.
    if getattr(inner, "num_workers", 0) and hasattr(inner, "multiprocessing_context"):
        inner.multiprocessing_context = protected_context(inner.multiprocessing_context)
        if getattr(inner.worker_init_fn, "func", None) is not _init_worker:
            inner.worker_init_fn = partial(_init_worker, inner.worker_init_fn)
    return loader


def protected_context(usual: context.BaseContext | None = None) -> context.BaseContext:
    """Return a multiprocessing context like `usual`, whose processes ignore preemption signals."""
    if (usual or multiprocessing).get_start_method() == "fork":
        return _ForkContext()
    with _signals_blocked():  # Spawning needs this helper process, which gets the signal too.
        resource_tracker.ensure_running()
    # A fork server would itself die of the signal, so its workers are spawned instead.
    return _SpawnContext()


def _init_worker(usual: Callable[[int], None] | None, worker_id: int) -> None:
    """Ignore the blocked signals by a handler instead, now that torch has set its own.

    A program that the dataset starts would inherit the block, and could not be terminated.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    for number in blocked:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
    if usual:
        usual(worker_id)


class _Worker(BaseProcess):
    """A process that blocks SIGTERM, and is terminated through a semaphore instead."""

    # The standard library sets these.
    _start_method: str
    _parent_pid: int
    _popen: Any

    def start(self) -> None:
        self._exit_request = multiprocessing.get_context(self._start_method).Semaphore(0)
        with _signals_blocked():
            super().start()
        # At exit, multiprocessing calls `terminate` on this object, and not on the process.
        self._popen.terminate = partial(_terminate, weakref.proxy(self._popen), self._exit_request)

    def run(self) -> None:
        threading.Thread(target=self._exit_when_asked_or_orphaned, daemon=True).start()
        super().run()

    def _exit_when_asked_or_orphaned(self) -> None:
        while os.getppid() == self._parent_pid:
            if self._exit_request.acquire(timeout=_PARENT_CHECK_SECONDS):
                break
        os._exit(0)


class _ForkedWorker(_Worker, context.ForkProcess):
    pass


class _SpawnedWorker(_Worker, context.SpawnProcess):
    pass


class _ForkContext(context.ForkContext):
    Process = _ForkedWorker


class _SpawnContext(context.SpawnContext):
    Process = _SpawnedWorker


def _terminate(popen: Any, exit_request: Semaphore) -> None:
    exit_request.release()
    if popen.wait(_EXIT_SECONDS) is None:
        popen.kill()


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block the preemption signals in this thread, and so in any process that it starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _USUAL_SIGNALS | caught_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
