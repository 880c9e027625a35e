"""What each saver costs the loop, in time and in memory, all interleaved in one training run."""

import time
from collections import defaultdict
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
            saver.wait()
            job.state["optimizer"].step()
        peaks[name] = memory("VmHWM") - before

    undisturbed: list[float] = []
    seconds: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in savers}
    for _ in range(rounds):
        for name, saver in savers.items():
            undisturbed.append(timed(job.step))
            # The first save follows a gap, as at any interval but 1. The next two do not.
            for kind in ("apart", "consecutive", "consecutive"):
                stall = timed(saver.save, next(steps))
                seconds[name][f"stall_{kind}"].append(stall)
                seconds[name][f"cost_{kind}"].append(stall + timed(job.step))
                if kind == "apart":
                    saver.wait()
            saver.wait()
    for saver in savers.values():
        saver.close()

    step = median(undisturbed)
    return step, {
        name: {"peak_bytes": peaks[name]}
        | {what: median(all_) - step * what.startswith("cost") for what, all_ in found.items()}
        for name, found in seconds.items()
    }
