"""Each saver's stall and memory, all interleaved in one training run."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from statistics import median

from benchmarks.compare.jobs import Job
from benchmarks.compare.savers import Saver
from benchmarks.memory import memory, reset_peak


def timed(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def measure(
    job: Job, makers: Mapping[str, Callable[[], Saver]], rounds: int
) -> tuple[float, dict[str, dict[str, float]]]:
    """The seconds of an undisturbed step, and each saver's figures."""
    steps = count(1)
    savers, peaks = {}, {}
    for name, make in makers.items():
        before = memory("VmRSS")
        reset_peak()
        saver = savers[name] = make()
        for _ in range(3):
            saver.save(next(steps))
            saver.tidy()
            job.state["optimizer"].step()
        peaks[name] = memory("VmHWM") - before

    undisturbed: list[float] = []
    stalls: dict[str, list[float]] = {name: [] for name in savers}
    for _ in range(rounds):
        for name, saver in savers.items():
            undisturbed.append(timed(job.step))
            saver.save(next(steps))  # This save follows a gap, so it is not timed.
            job.step()
            saver.wait()
            for _ in range(2):
                stalls[name].append(timed(saver.save, next(steps)))
                job.step()
            saver.tidy()
    for saver in savers.values():
        saver.close()

    return median(undisturbed), {
        name: {"peak_bytes": peaks[name], "stall": median(stalls[name])} for name in savers
    }
