"""One save after another: the copy in the training thread, and the rest in the background."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from wdcp.errors import UsageError
from wdcp.history.changes import going_back
from wdcp.training.adapters import active_adapters
from wdcp.training.background import Background
from wdcp.training.buffers import Buffers
from wdcp.training.capture import Capture
from wdcp.training.copying import LateCopy
from wdcp.training.stats import Meter, why_not_predicted
from wdcp.training.writer import Writer


class Saving:
    def __init__(
        self, background: Background, *, overlap: bool, trust_frozen: bool, allow_pickle: bool
    ) -> None:
        self.meter = Meter()
        self.durable_step: int | None = None
        self._background, self._buffers = background, Buffers(overlap=overlap)
        self._trust_frozen, self._allow_pickle = trust_frozen, allow_pickle
        self._late: LateCopy | None = None
        self._unhook: list[Callable[[], None]] = []

    def save(
        self,
        writer: Writer,
        state: Mapping[str, Any],
        step: int,
        metrics: Mapping[str, float],
        *,
        may_skip: bool,
    ) -> Future[int]:
        called = time.perf_counter()
        if not self._background.settle(may_skip=may_skip):
            return self._background.skip(step)
        started, previous = time.perf_counter(), self.durable_step
        if previous is not None and step < previous:
            raise UsageError(going_back(step, previous))
        capture = Capture(state, allow_pickle=self._allow_pickle)
        stepped = capture.stepped

        def write() -> None:
            if late:
                late.run()
            part, stored = writer.write(snapshot, step, metrics, late.confirm if late else None)
            self._buffers.note_moved(part.changed())
            seconds, gap = time.perf_counter() - copied, step - (previous or 0)
            self.meter.note_stored(part, stored, seconds, gap, why_not_predicted(part, stepped))
            self.durable_step = step

        try:
            trust = self._trust_frozen and not writer.base_is_due(step)
            snapshot, later = self._buffers.snapshot(capture, trust=trust)
            late = self._late = LateCopy(later) if later else None
            if late and not self._unhook:
                adapters = active_adapters().values()
                self._unhook = [adapter.before_steps(self.finish_copy) for adapter in adapters]
            copied = time.perf_counter()
            self.meter.note_save(waited=started - called, copied=copied - started)
            return self._background.start(step, write)
        except BaseException:
            writer.doubt_parent()  # The buffers may no longer hold what it takes them to.
            if self._late:
                self._late.abandon()
            raise

    def finish_copy(self) -> None:
        """After this, the live state may change."""
        if self._late:
            self.meter.note_late_copy(self._late.before_step())
            self._late = None

    def close(self) -> None:
        for unhook in self._unhook:
            unhook()
        self._buffers, self._late = Buffers(), None
