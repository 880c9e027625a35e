"""The loop behind `Checkpointer.steps`: which passes are saved, and when it ends."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from wdcp.errors import UsageError
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.distributed.schedule import after_pass, first_agenda
from wdcp.training.loop.preemption import Preemption
from wdcp.training.stats import StatsRecorder

logger = logging.getLogger("wdcp")


@dataclass
class Pass:
    """What the body of the loop has asked for, and then what is to be done with its step."""

    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    save: bool = False
    last: bool = False


@dataclass
class Loop:
    name: str
    total: int | None
    # None for as often as `overhead` allows.
    every: int | None
    overhead: float
    preemption: Preemption
    current: Pass | None = None
    interval: int = 1

    def run(
        self,
        start: int,
        team: Coordinator,
        meter: StatsRecorder,
        finish_pass: Callable[[Pass], None],
        finish_loop: Callable[[bool], None],
    ) -> Iterator[int]:
        """`finish_loop` is told whether the process is about to exit."""
        step, agenda, session = start, first_agenda(start), team.session
        self.preemption.watch()
        try:
            while step != agenda.stop_at and (self.total is None or step < self.total):
                done, started = Pass(step + 1), time.perf_counter()
                self.current = done
                yield step
                self.current, step = None, step + 1
                if team.session != session:
                    raise UsageError("After resume(), leave the loop and call steps() again.")
                meter.note_step(time.perf_counter() - started)
                self.interval = self.every or meter.interval(self.overhead)
                change = partial(
                    after_pass,
                    step=step,
                    stop=done.last,
                    signal=self.preemption.received,
                    interval=self.interval if team.leads and not self.every else None,
                )
                agenda = team.update(self.name, first_agenda(start), change)
                done.last = step in (self.total, agenda.stop_at)
                due = step % self.every == 0 if self.every else step in agenda.saves
                done.save |= due or done.last
                finish_pass(done)
            finish_loop(bool(agenda.signal))
        finally:
            self.current = None
            self.preemption.unwatch()
        if number := agenda.signal or self.preemption.received:
            self.preemption.received = 0
            finish_loop(True)
            logger.warning("Stopping for %s. Step %d is saved.", signal.Signals(number).name, step)
            raise SystemExit(128 + number)
