"""Runs the job to its end, one process after another, and accounts for the time."""

import hashlib
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from benchmarks.compare.savers import flat_tensors
from benchmarks.finish.plan import KILL_MARGIN, Kill, SaveCost
from benchmarks.finish.processes import Pipe, forked
from benchmarks.finish.tools import Intervals, Tool
from benchmarks.workloads import Training

PHASES = USEFUL, REDONE, STALL, RESTORE, RESTART = (
    "Useful steps",
    "Redone steps",
    "Stalls",
    "Restores",
    "Restarts",
)


class Job(NamedTuple):
    steps: int
    width: int
    layers: int

    def build(self) -> Training:
        return Training("amp-clip", self.width, self.layers, batch=8)


class Setup(NamedTuple):
    """A tool, and where and how often it saves."""

    tool: type[Tool]
    url: str
    intervals: Intervals

    def open(self, training: Training, local: Path) -> Tool:
        return self.tool(training.state, self.url, local, self.intervals)


class Mark(NamedTuple):
    """The start of a phase, which lasts until the next mark."""

    time: float
    phase: str
    step: int | None = None


class Outcome(NamedTuple):
    seconds: dict[str, float]
    redone_steps: int
    # The hash of the final weights and optimizer state.
    digest: str


class Unsaved(Tool):
    """Saves nothing, for the unbroken run."""

    def restore(self) -> int:
        return 0

    def save(self, step: int) -> None:
        pass


def _train(training: Training, step: int) -> None:
    # The batch depends only on the step, so no tool has to save a generator.
    torch.default_generator.manual_seed(step)
    training.step()


def _digest(training: Training) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(flat_tensors(training.state).items()):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _live(parent: Pipe, job: Job, setup: Setup, local: Path, kill: Kill | None) -> None:
    """Resume and train until the kill or the job's end. Send marks, and at the end a digest."""

    def mark(phase: str, step: int | None = None) -> None:
        parent.send(Mark(time.monotonic(), phase, step))

    training = job.build()
    mark(RESTORE)
    tool = setup.open(training, local)
    for step in range(tool.restore(), kill.step + KILL_MARGIN if kill else job.steps):
        mark(USEFUL, step)
        if kill and step == kill.step:
            threading.Timer(kill.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        _train(training, step)
        if (step + 1) % setup.intervals.save == 0 or step + 1 == job.steps:
            mark(STALL)
            tool.save(step + 1)
    if kill:
        signal.pause()
    tool.wait()
    mark(RESTART)
    parent.send(_digest(training))


def account(marks: Sequence[Mark]) -> tuple[dict[str, float], int]:
    """Return the seconds in each phase, and the number of steps that were started again."""
    seconds, redone = dict.fromkeys(PHASES, 0.0), 0
    last_try = {mark.step: mark for mark in marks}
    for mark, following in pairwise(marks):
        is_redone = mark.phase == USEFUL and last_try[mark.step] is not mark
        seconds[REDONE if is_redone else mark.phase] += following.time - mark.time
        redone += is_redone
    return seconds, redone


def finish(job: Job, setup: Setup, kills: Sequence[Kill]) -> Outcome:
    marks = [Mark(time.monotonic(), RESTART)]
    with ExitStack() as machine:
        local = machine.enter_context(setup.tool.machine())
        for kill in kills:
            with forked(_live, job, setup, local, kill) as life, suppress(EOFError):
                while True:
                    marks.append(life.recv())
            marks.append(Mark(time.monotonic(), RESTART))
            if kill.loses_machine:
                machine.close()
                local = machine.enter_context(setup.tool.machine())
        with forked(_live, job, setup, local, None) as life:
            while isinstance(message := life.recv(), Mark):
                marks.append(message)
    return Outcome(*account(marks), digest=message)


def _time_saves(parent: Pipe, job: Job, setup: Setup, local: Path) -> None:
    training, costs, step = job.build(), [], 0
    tool = setup.open(training, local)
    tool.restore()
    for _ in range(3):
        for _ in range(setup.intervals.save):
            _train(training, step := step + 1)
        started = time.monotonic()
        tool.save(step)
        stall = time.monotonic() - started
        tool.wait()
        costs.append((stall, time.monotonic() - started))
    # The first save also connects and allocates.
    parent.send(SaveCost(*map(fmean, zip(*costs[1:], strict=True))))


def save_cost(job: Job, setup: Setup) -> SaveCost:
    """Measure a few saves, each on an idle link."""
    with setup.tool.machine() as local, forked(_time_saves, job, setup, local) as trainer:
        return SaveCost(*trainer.recv())
