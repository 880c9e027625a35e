"""Measuring what saving costs."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from wdcp.codec.encoder import PartEncoder
from wdcp.repository.interface import Durable
from wdcp.training.loop.interval import shortest_interval, steps_between_trials

# The first saves compile kernels and fault in buffers, so they say nothing about later ones.
_WARM_UP_SAVES = 3
# One whole default chain, so that the cost of its base is counted once.
_SAMPLES = 17
_WARN_FRACTION, _WARN_SECONDS = 0.1, 1.0

logger = logging.getLogger("wdcp")


@dataclass(frozen=True)
class Stats:
    """The saves that this `Checkpointer` has committed. `docs/api.md` explains each field."""

    saves: int = 0
    state_bytes: int = 0
    sent_bytes: int = 0
    stored_bytes: int = 0
    ratio: float = 0.0
    stall_seconds: float = 0.0
    lag_seconds: float = 0.0
    lag_steps: int = 0
    every: int = 1
    why_not_predicted: str | None = None
    staged_lag_seconds: float = 0.0
    staged_lag_steps: int = 0


class StatsRecorder:
    """Collects timings and sizes, all by one `clock`.

    `record_stored` is called from the save thread, and the rest from the training thread.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._totals = Stats()
        self._saved_bytes = self._saves_started = 0
        # The steps that saves have covered since the last two consecutive ones.
        self._steps_apart = 0
        self._stalled = self._waited = self._warm_since = self._step_started = 0.0
        self._warned = self.is_staging = False
        self._steps, self._copies, self._stores_consecutive, self._stores_apart = (
            deque[float](maxlen=_SAMPLES) for _ in range(4)
        )

    def summary(self, step: int, staged_step: int | None, durable: Durable, every: int) -> Stats:
        return replace(
            self._totals,
            stall_seconds=self._stalled / max(self._saves_started, 1),
            lag_seconds=self._totals.staged_lag_seconds + durable.delay,
            lag_steps=step - (durable.step or 0),
            staged_lag_steps=step - (staged_step or 0),
            every=every,
        )

    def start_step(self) -> None:
        self._step_started = self.clock()

    def end_step(self) -> None:
        self._steps.append(self.clock() - self._step_started)
        self.start_step()

    def record_stall(self, *, waited: float, copied: float) -> None:
        """Record how long a save waited for the previous one, and how long its copy took."""
        self._saves_started += 1
        self._stalled += waited + copied
        self._step_started += waited + copied  # That time was not spent on training.
        if self._saves_started <= _WARM_UP_SAVES:
            self._warm_since = self.clock()
            return
        self._copies.append(copied)
        self._waited += waited
        if self._warned or self._waited <= _WARN_SECONDS:
            return
        if (fraction := self._waited / (self.clock() - self._warm_since)) > _WARN_FRACTION:
            self._warned = True
            logger.warning(
                "Training spends %.0f%% of its time waiting for earlier saves to be stored. "
                "Give wdcp more cores, or %s.",
                100 * fraction,
                "a faster staging folder" if self.is_staging else "a fast folder as staging=FOLDER",
            )

    def record_deferred_wait(self, seconds: float) -> None:
        """Record how long an optimizer step waited for an overlapped copy."""
        self._stalled += seconds
        if self._copies:
            self._copies[-1] += seconds

    def record_stored(
        self, part: PartEncoder, stored: int, seconds: float, gap: int, why_not: str | None
    ) -> None:
        """Record a committed save that came `gap` steps after the one before it."""
        totals = self._totals
        if totals.saves >= _WARM_UP_SAVES:
            self._record_store_time(seconds, gap)
        self._saved_bytes += part.state_bytes
        self._totals = Stats(
            saves=totals.saves + 1,
            state_bytes=part.state_bytes,
            sent_bytes=totals.sent_bytes + part.size,
            stored_bytes=totals.stored_bytes + stored,
            ratio=self._saved_bytes / (totals.stored_bytes + stored),
            staged_lag_seconds=seconds,
            why_not_predicted=why_not,
        )

    def interval(self, overhead: float) -> int:
        """Return the interval for `every="auto"`, which is 1 until there are measurements."""
        consecutive, apart = list(self._stores_consecutive), list(self._stores_apart)
        if not (self._steps and self._copies and (consecutive or apart)):
            return 1
        step, store_apart = fmean(self._steps), fmean(apart or consecutive)
        patience = steps_between_trials(overhead, step=step, store_apart=store_apart)
        is_trial = self._steps_apart >= patience
        return shortest_interval(
            overhead,
            step=step,
            copy=fmean(self._copies),
            store_consecutive=0 if is_trial else fmean(consecutive or apart),
            store_apart=store_apart,
        )

    def _record_store_time(self, seconds: float, gap: int) -> None:
        if gap > 1:
            self._stores_apart.append(seconds)
            self._steps_apart += gap
            return
        if self._steps_apart:
            # The earlier times are out of date, and one slow save among them would fail each trial.
            self._stores_consecutive.clear()
        self._stores_consecutive.append(seconds)
        self._steps_apart = 0
