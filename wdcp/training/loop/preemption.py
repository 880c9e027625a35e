"""Turning a signal into a request to stop after the pass."""

import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

from wdcp.errors import UsageError


class Preemption:
    def __init__(self, signals: Iterable[int]) -> None:
        try:
            self._signals = {signal.Signals(number) for number in signals}
        except (TypeError, ValueError) as error:
            raise UsageError(f"signals must be a list such as [signal.SIGUSR1]: {error}.") from None
        if self._signals & {signal.SIGKILL, signal.SIGSTOP}:
            raise UsageError("No program can catch SIGKILL or SIGSTOP. Leave them out of signals.")
        self.received = 0
        self._before: dict[int, Any] = {}
        self._process = os.getpid()

    def watch(self) -> None:
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                self._before[number] = signal.signal(number, self._handle) or signal.SIG_DFL

    def unwatch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._before.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)

    def exit_if_owed(self) -> None:
        """A loop that was left early has not answered a signal that would have been fatal."""
        number, self.received = self.received, 0
        if number and self._before.get(number, signal.SIG_DFL) == signal.SIG_DFL:
            raise SystemExit(128 + number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked worker has no loop to stop, and must still be able to die.
            self.unwatch()
            signal.raise_signal(number)
            return
        self.received = self.received or number
        before = self._before[number]
        if callable(before) and before is not signal.default_int_handler:
            before(number, frame)
