"""Counting a loop's steps, and deciding which are saved and which is the last."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from wdcp.errors import UsageError
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.distributed.schedule import after_step, first_schedule
from wdcp.training.loop.preemption import Preemption
from wdcp.training.options import merge_metrics
from wdcp.training.stats import StatsRecorder


class Loop:
    """One training loop. It only makes decisions, and the `Checkpointer` acts on them.

    `every` is the number of steps or the time between saves, or None to save as often as
    `overhead` allows. The loop catches its signals from `catch_signals()` until `close()`.
    """

    def __init__(
        self,
        step: int,
        total: int | None,
        every: int | timedelta | None,
        overhead: float,
        preemption: Preemption,
        coordinator: Coordinator,
        stats: StatsRecorder,
    ) -> None:
        self.step, self.interval, self.preemption = step, 1, preemption
        self.running = total is None or step < total
        self.stop_requested = False
        # The metrics of the last finished step, or None before the first.
        self.last_metrics: dict[str, float] | None = None
        self._total, self._every, self._overhead = total, every, overhead
        self._coordinator, self._stats = coordinator, stats
        self._session, self._key = coordinator.session, coordinator.new_key("loop")
        self._first_schedule, self._signal = first_schedule(step, save_first=every is None), 0
        # When the leader's clock last asked for a save.
        self._timed_step, self._timed_at = step, stats.clock()
        self._metrics: dict[str, float] = {}
        self._save_requested = False
        stats.start_step()

    @property
    def reached_total(self) -> bool:
        return self.step == self._total

    def catch_signals(self) -> None:
        if self.running:
            self.preemption.install(pollable=self._coordinator.size > 1)

    def report(self, metrics: Mapping[str, float] | None, *, save: bool) -> None:
        """Add metrics to the step that is under way."""
        self._metrics = merge_metrics(self._metrics, metrics)
        self._save_requested |= save

    def take_report(self) -> tuple[dict[str, float], bool]:
        """Return the reported metrics and whether a save was asked for, and forget both."""
        report = self._metrics, self._save_requested
        self._metrics, self._save_requested = {}, False
        return report

    def advance(self) -> bool:
        """Count the step that was under way as finished, and return whether to save it."""
        if self._coordinator.session != self._session:
            raise UsageError("After resume(), leave the loop and call steps() again.")
        self.step += 1
        self._stats.end_step()
        interval = self._next_interval()
        change = partial(
            after_step,
            step=self.step,
            stop=self.stop_requested,
            signal=self.preemption.received,
            interval=interval if self._coordinator.is_leader else None,
        )
        schedule = self._coordinator.update(self._key, self._first_schedule, change)
        self.running = self.step not in (self._total, schedule.stop_at)
        self._signal = schedule.signal
        self.preemption.receive(schedule.signal)
        counted = isinstance(self._every, int)
        due = self.step % self.interval == 0 if counted else self.step in schedule.saves
        self.last_metrics, requested = self.take_report()
        return requested or due or not self.running

    def take_signal(self) -> int:
        """Return the signal that this rank or another has received, or 0, and forget it."""
        number, self.preemption.received = self._signal or self.preemption.received, 0
        self._signal = 0
        return number

    def close(self) -> None:
        self.running = False
        self.preemption.uninstall()

    def _next_interval(self) -> int | None:
        """Update `interval`, and return in how many steps to schedule a save, or None for none."""
        if self._every is None:
            self.interval = self._stats.interval(self._overhead)
            return self.interval
        if isinstance(self._every, int):
            self.interval = self._every
        elif (now := self._stats.clock()) - self._timed_at >= self._every.total_seconds():
            self.interval = self.step - self._timed_step
            self._timed_step, self._timed_at = self.step, now
            return 0
        return None
