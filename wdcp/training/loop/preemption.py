"""Turning a signal into a request to stop after the current step."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

from wdcp.errors import UsageError


class Preemption:
    """While installed, records the first of `signals` in `received`, and lets training go on."""

    def __init__(self, signals: Iterable[int]) -> None:
        try:
            self._signals = {signal.Signals(number) for number in signals}
        except (TypeError, ValueError) as error:
            raise UsageError(f"signals must be a list such as [signal.SIGUSR1]: {error}.") from None
        if self._signals & {signal.SIGKILL, signal.SIGSTOP}:
            raise UsageError("No program can catch SIGKILL or SIGSTOP. Leave them out of signals.")
        # The signal that has yet to be answered, or 0, and the monotonic time when it came.
        self.received, self.received_at = 0, 0.0
        self._previous: dict[int, Any] = {}
        self._installed = self._has_wakeup_pipe = False
        self._pid = os.getpid()

    def install(self, *, pollable: bool = False) -> None:
        """Catch the signals. With `pollable`, another thread can see them with `poll`."""
        if not (self._signals and _in_main_thread()):
            return
        self._installed = True
        for number in self._signals:
            self._previous[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, self)
        if pollable:
            _read_wakeup_pipe()  # Drop the signals that an earlier loop has left there.
            other = signal.set_wakeup_fd(_wakeup_pipe()[1], warn_on_full_buffer=False)
            self._has_wakeup_pipe = other in (-1, _wakeup_pipe()[1])
            if not self._has_wakeup_pipe:  # An event loop needs it.
                signal.set_wakeup_fd(other)

    def uninstall(self) -> None:
        """Stop catching the signals. In another thread, the next signal completes this."""
        self._installed = False
        if not _in_main_thread():
            return
        for number, handler in self._previous.items():
            if self._handles(number):
                signal.signal(number, handler)
        if self._has_wakeup_pipe:
            self._has_wakeup_pipe = False
            _leave_wakeup_pipe(_wakeup_pipe()[1])

    def receive(self, number: int) -> None:
        """Record a signal, unless one is waiting for an answer already."""
        if number and not self.received:
            self.received_at, self.received = time.monotonic(), number

    def poll(self) -> int:
        """Return a signal that has come, or 0, even if its handler has not run.

        Python runs no handler while the main thread is in native code, such as a collective.
        """
        arrived = self._signals.intersection(_read_wakeup_pipe() if self._has_wakeup_pipe else ())
        return self.received or min(arrived, default=0)

    def exit_if_unanswered(self) -> None:
        """Exit if the loop was left early, after a signal that would have ended the process."""
        number, self.received = self.received, 0
        if number and self._previous.get(number, signal.SIG_DFL) == signal.SIG_DFL:
            raise SystemExit(128 + number)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._installed and os.getpid() == self._pid:
            self.receive(number)
        elif self._handles(number):
            # A forked child, or the owner of a dropped `Checkpointer`, has no loop to stop.
            self.uninstall()
            signal.raise_signal(number)
            return
        previous = self._previous[number]
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)

    def _handles(self, number: int) -> bool:
        return signal.getsignal(number) is self


def caught_signals() -> set[int]:
    """Return the signals that a loop is catching now."""
    return {each for each in signal.Signals if isinstance(signal.getsignal(each), Preemption)}


def _in_main_thread() -> bool:
    """Python lets only the main thread set a signal's handler."""
    return threading.current_thread() is threading.main_thread()


@cache
def _wakeup_pipe() -> tuple[int, int]:
    """Return the pipe to which Python writes each signal's number.

    It is never closed, because only the main thread can make Python stop writing to it.
    """
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    # A forked child's signals would otherwise pass for its parent's.
    os.register_at_fork(after_in_child=partial(_leave_wakeup_pipe, ends[1]))
    return ends


def _leave_wakeup_pipe(write_end: int) -> None:
    """Stop writing signals to our pipe, but leave anyone else's in place."""
    if (other := signal.set_wakeup_fd(-1)) != write_end:
        signal.set_wakeup_fd(other)


def _read_wakeup_pipe() -> bytes:
    with suppress(BlockingIOError):
        return os.read(_wakeup_pipe()[0], 1 << 16)
    return b""
