"""Turning a signal into a request to stop after the current step."""

import os
import signal
import threading
from collections.abc import Iterable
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
        self.received = 0
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    def install(self) -> None:
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                self._previous[number] = signal.signal(number, self._handle) or signal.SIG_DFL

    def uninstall(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)

    def exit_if_unanswered(self) -> None:
        """Exit if the loop was left early, after a signal that would have ended the process."""
        number, self.received = self.received, 0
        if number and self._previous.get(number, signal.SIG_DFL) == signal.SIG_DFL:
            raise SystemExit(128 + number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked worker has no loop to stop, and must still be able to die.
            self.uninstall()
            signal.raise_signal(number)
            return
        self.received = self.received or number
        previous = self._previous[number]
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)
