"""One save after another: the copy in the training thread, and the rest in the background."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from wdcp.errors import UnavailableError, UsageError
from wdcp.history.changes import going_back
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.save.background import Background
from wdcp.training.save.copying import LateCopy
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.snapshots import Buffers
from wdcp.training.save.writer import Draft, Request, Turn, Writer
from wdcp.training.stats import StatsRecorder, why_not_predicted


class Saving:
    def __init__(
        self, background: Background, *, overlap: bool, trust_frozen: bool, allow_pickle: bool
    ) -> None:
        self.meter = StatsRecorder()
        self.durable_step: int | None = None
        self._background, self._buffers = background, Buffers(overlap=overlap)
        self._trust_frozen, self._allow_pickle = trust_frozen, allow_pickle
        self._late: LateCopy | None = None
        self._unhook: list[Callable[[], None]] = []

    def save(
        self, writer: Writer, state: Mapping[str, Any], request: Request, *, may_skip: bool
    ) -> Future[int]:
        # The turn is taken whatever happens next, so that the ranks stay in step.
        step, turn, called = request.step, writer.next_turn(), time.perf_counter()
        with turn.round:
            if not self._background.settle(may_skip=may_skip):
                skipped = self._background.skip(step)
                turn.round.withdraw(skipped.exception() or UnavailableError())
                return skipped
            started = time.perf_counter()
            if self.durable_step is not None and step < self.durable_step:
                raise UsageError(going_back(step, self.durable_step))
            capture = Flattener(state, allow_pickle=self._allow_pickle, members=writer.team.members)
            try:
                draft = self._copy(capture, request, writer.base_is_due(step))
                copied = time.perf_counter()
                self.meter.note_save(waited=started - called, copied=copied - started)
                write = partial(
                    self._write, writer, turn, draft, self._late, capture.stepped, copied
                )
                return self._background.start(step, write)
            except BaseException:
                writer.doubt_parent()  # The buffers may no longer hold what it takes them to.
                if self._late:
                    self._late.abandon()
                raise

    def _copy(self, capture: Flattener, request: Request, is_base: bool) -> Draft:
        snapshot, later = self._buffers.snapshot(capture, trust=self._trust_frozen and not is_base)
        late = self._late = LateCopy(later) if later else None
        if late and not self._unhook:
            adapters = active_adapters().values()
            self._unhook = [adapter.before_steps(self.finish_copy) for adapter in adapters]
        replicas = capture.replica_digests() if is_base else {}
        return Draft(snapshot, request, replicas, late.confirm if late else None)

    def _write(
        self,
        writer: Writer,
        turn: Turn,
        draft: Draft,
        late: LateCopy | None,
        stepped: list[OptimizerSpec],
        copied: float,
    ) -> None:
        with turn.round:
            try:
                if late:
                    late.run()
            except BaseException:
                writer.doubt_parent()
                raise
        part, stored = writer.write(turn, draft)
        self._buffers.note_moved(part.changed())
        step = draft.request.step
        seconds, gap = time.perf_counter() - copied, step - (self.durable_step or 0)
        self.meter.note_stored(part, stored, seconds, gap, why_not_predicted(part, stepped))
        self.durable_step = step

    def finish_copy(self) -> None:
        """After this, the live state may change."""
        if self._late:
            self.meter.note_late_copy(self._late.before_step())
            self._late = None

    def close(self) -> None:
        for unhook in self._unhook:
            unhook()
        self._buffers, self._late = Buffers(), None
