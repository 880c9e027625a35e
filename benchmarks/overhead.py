"""How much saving every step slows training, for each saver, with confidence intervals.

Each saver has two copies of the job, and saves only one. A turn times one step of each copy, back
to back, so that a drift in the machine's speed cancels. Run this on a quiet machine with at least
two cores. `docs/performance.md` gives the method.
"""

import argparse
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

import torch

from benchmarks.compare import savers
from benchmarks.compare.sizes import CHAIN
from benchmarks.servers import Server
from benchmarks.workloads import Training

CONTROL = "no saver"
SAVERS = [CONTROL, *savers.kinds("")]
# Left to itself, glibc returns memory to the kernel now and then, and a step then takes anything
# up to thousands of page faults.
STEADY_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
# These turns load the kernels and fault in the buffers.
_WARM_UP_TURNS = 3
_HERE = Path(__file__).parents[1]
_RESAMPLES = 2000


class Size(NamedTuple):
    width: int
    layers: int


class Turn(NamedTuple):
    """The seconds of a step without a save, and of one with it."""

    plain: float
    saved: float
    # How much longer the saved step's thread spent on anything but computing the step.
    blocked: float
    # The time in `save()` itself, and the CPU time of the process's other threads.
    stall: float
    background_cpu: float


class _Control(savers.Saver):
    def save(self, step: int) -> None:
        pass


def cpu_seconds(function: Callable[[], object]) -> float:
    """Call `function`, and return the CPU time that this thread spent in it."""
    started = time.thread_time()
    function()
    return time.thread_time() - started


class _Pair:
    """Two copies of a job, of which one is saved."""

    def __init__(self, size: Size, make_saver: Callable[..., savers.Saver], path: Path) -> None:
        self._plain, self._saved = (Training("amp-clip", *size, batch=8) for _ in range(2))
        for job in (self._plain, self._saved):
            job.step()  # This creates the optimizer's state.
        self.saver, self._step = make_saver(self._saved.state, path), 0

    def take_turn(self) -> Turn:
        self._step += 1
        # The first of the two steps finds the caches colder, so they take turns to go first.
        if self._step % 2:
            plain, plain_cpu = self._plain_step()
            saved, saved_cpu, stall, background = self._saved_step()
        else:
            saved, saved_cpu, stall, background = self._saved_step()
            plain, plain_cpu = self._plain_step()
        self.saver.tidy()
        return Turn(plain, saved, (saved - saved_cpu) - (plain - plain_cpu), stall, background)

    def _plain_step(self) -> tuple[float, float]:
        started = time.perf_counter()
        cpu = cpu_seconds(self._plain.step)
        return time.perf_counter() - started, cpu

    def _saved_step(self) -> tuple[float, float, float, float]:
        """Save, train, and wait for the save, as the next save would."""
        background_before = time.process_time() - time.thread_time()
        started = time.perf_counter()
        self.saver.save(self._step)
        stall = time.perf_counter() - started
        cpu = cpu_seconds(self._saved.step)
        self.saver.wait()
        seconds = time.perf_counter() - started
        return seconds, cpu, stall, time.process_time() - time.thread_time() - background_before


def train(width: str, layers: str, *names: str) -> None:
    """For each saver's name that is read, print one turn. This runs in a checkout's process."""
    torch.set_num_threads(1)  # One core trains, and one is spare.
    warnings.filterwarnings("ignore", module="torch")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = ""
        if "wdcp, server" in names:
            url = stack.enter_context(Server(folder / "store")).url("run")
        kinds = savers.kinds(url) | {CONTROL: _Control}
        size = Size(int(width), int(layers))
        pairs = {name: _Pair(size, kinds[name], folder / name) for name in names}
        for pair in pairs.values():
            stack.callback(pair.saver.close)
            for _ in range(_WARM_UP_TURNS):
                pair.take_turn()
        # Otherwise a full garbage collection takes longer than a step, and lands on any saver.
        gc.freeze()
        print("ready", flush=True)
        for line in sys.stdin:
            print(json.dumps(pairs[line.strip()].take_turn()), flush=True)


def _start(checkout: Path, size: Size, names: Sequence[str]) -> subprocess.Popen[str]:
    """Run `train` with a checkout's wdcp, and with the benchmarks of this one."""
    code = (
        "import sys; sys.path.insert(0, sys.argv[1]); import wdcp; del sys.path[0];"
        "from benchmarks.overhead import train; train(*sys.argv[2:])"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, checkout.resolve(), *map(str, size), *names],
        cwd=_HERE,
        env=os.environ | STEADY_ALLOCATOR | {"WDCP_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _read_line(trainer: subprocess.Popen[str]) -> str:
    if not (line := trainer.stdout and trainer.stdout.readline()):
        raise RuntimeError(f"A trainer exited with status {trainer.wait()}.")
    return line


def measure(
    size: Size, names: Sequence[str], others: Sequence[Path], turns: int
) -> dict[str, list[Turn]]:
    """Return the turns of each saver in this checkout, and of wdcp in the other checkouts."""
    with ExitStack() as stack:
        here = stack.enter_context(_start(_HERE, size, names))
        rows = {name: (here, name) for name in names}
        for other in others:
            rows[f"wdcp at {other}"] = stack.enter_context(_start(other, size, ["wdcp"])), "wdcp"
        for trainer in {trainer for trainer, _ in rows.values()}:
            _read_line(trainer)
        found: dict[str, list[Turn]] = {row: [] for row in rows}
        rng = random.Random(0)
        for _ in range(turns):
            # The order changes, so that no saver always follows the same one.
            for row in rng.sample(list(rows), len(rows)):
                trainer, name = rows[row]
                print(name, file=trainer.stdin, flush=True)
                found[row].append(Turn(*json.loads(_read_line(trainer))))
    return found


def estimate(
    turns: Sequence[Turn], statistic: Callable[[Sequence[Turn]], float]
) -> tuple[float, float, float]:
    """Return a statistic, and the ends of its 95% confidence interval by the bootstrap."""
    rng = random.Random(0)
    resampled = (statistic(rng.choices(turns, k=len(turns))) for _ in range(_RESAMPLES))
    low, *_, high = quantiles(resampled, n=40)
    return statistic(turns), low, high


def slowdown(turns: Sequence[Turn]) -> float:
    """Compare the total times. A median would leave out the rare saves that write a base."""
    return sum(turn.saved for turn in turns) / sum(turn.plain for turn in turns) - 1


def blocked(turns: Sequence[Turn]) -> float:
    return sum(turn.blocked for turn in turns) / sum(turn.plain for turn in turns)


def table_row(name: str, turns: Sequence[Turn]) -> str:
    shares = ["{:.1%} ({:.1%} to {:.1%})".format(*estimate(turns, f)) for f in (slowdown, blocked)]
    stall = 1000 * median(turn.stall for turn in turns)
    background = 1000 * fmean(turn.background_cpu for turn in turns)
    return f"| {name} | {' | '.join(shares)} | {stall:.1f} | {background:.1f} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="other checkouts to compare with")
    parser.add_argument("--width", type=int, default=156, help="the model's width")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--savers", nargs="+", choices=SAVERS, default=SAVERS, metavar="NAME")
    parser.add_argument("--turns", type=int, default=4 * CHAIN, help="how many turns each takes")
    options = parser.parse_args(arguments)
    if options.turns < 2:
        parser.error("--turns must be at least 2.")
    if strangers := [one for one in options.others if not (one / "wdcp").is_dir()]:
        parser.error(f"{strangers[0]} is not a checkout of wdcp.")
    found = measure(
        Size(options.width, options.layers), options.savers, options.others, options.turns
    )
    step = fmean(turn.plain for turns in found.values() for turn in turns)
    print(f"A step takes {1000 * step:.0f} ms. In brackets are 95% confidence intervals.\n")
    print("| Saver | Slowdown | Blocked | Stall, ms | Background CPU, ms |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in sorted(found, key=lambda name: slowdown(found[name])):
        print(table_row(name, found[name]))


if __name__ == "__main__":
    main()
