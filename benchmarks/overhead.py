"""What saving every step costs the 15 MB job: `python -m benchmarks.overhead [OTHER_CHECKOUT]`.

Each checkout trains in a process of its own, on one core. The processes take turns, and a turn is
a few steps without saving and a few with it, so that a drift in the machine's speed cancels. The
figures are medians over the turns. Run this on a quiet machine with at least two cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

_STEPS_PER_BLOCK = 4
# These turns compile the kernels and fault in the buffers.
_WARM_UP_TURNS = 2


class Turn(NamedTuple):
    """The seconds that one step took, on average over a turn."""

    plain_step: float
    saved_step: float
    # The CPU time of `save()` itself, and of all other threads.
    save_cpu: float
    background_cpu: float


def _train(folder: str) -> None:
    """Take a turn for each line of input, and print it. This runs in a checkout's process."""
    import torch

    import wdcp
    from benchmarks.compare.jobs import JOBS

    torch.set_num_threads(1)
    job, step = JOBS["gpt-tenth"](), 0
    with wdcp.Checkpointer(folder, job.state, keep_older=0) as checkpoints:
        checkpoints.resume()
        for _ in sys.stdin:
            started = time.perf_counter()
            for _ in range(_STEPS_PER_BLOCK):
                job.step()
            plain = time.perf_counter() - started
            # This save follows a gap, so it is not timed.
            checkpoints.save(step := step + _STEPS_PER_BLOCK)
            job.step()
            checkpoints.wait()

            started, save_cpu = time.perf_counter(), 0.0
            background_before = time.process_time() - time.thread_time()
            for _ in range(_STEPS_PER_BLOCK):
                cpu_before = time.thread_time()
                checkpoints.save(step := step + 1)
                save_cpu += time.thread_time() - cpu_before
                job.step()
            checkpoints.wait()
            saved = time.perf_counter() - started
            background = time.process_time() - time.thread_time() - background_before
            step += 1
            totals = plain, saved, save_cpu, background
            print(json.dumps([total / _STEPS_PER_BLOCK for total in totals]), flush=True)


def _start(checkout: Path, folder: str) -> subprocess.Popen[str]:
    """Run this file's `_train` on a checkout's code. That checkout need not have this file."""
    code = f"import runpy; runpy.run_path({__file__!r})['_train']({folder!r})"
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _take_turn(trainer: subprocess.Popen[str]) -> Turn:
    print(file=trainer.stdin, flush=True)
    if not (line := trainer.stdout and trainer.stdout.readline()):
        raise RuntimeError(f"A trainer exited with status {trainer.wait()}.")
    return Turn(*json.loads(line))


def measure(checkouts: list[Path], turns: int) -> list[list[Turn]]:
    """Return each checkout's turns."""
    with ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in checkouts]
        trainers = [stack.enter_context(one) for one in map(_start, checkouts, folders)]
        rounds = [[*map(_take_turn, trainers)] for _ in range(_WARM_UP_TURNS + turns)]
    return [list(each) for each in zip(*rounds[_WARM_UP_TURNS:], strict=True)]


def table_row(name: str, turns: list[Turn]) -> str:
    low, middle, high = quantiles(turn.saved_step / turn.plain_step - 1 for turn in turns)
    plain, _, save, background = (1000 * median(field) for field in zip(*turns, strict=True))
    slowdown = f"{middle:.1%} ({low:.1%} to {high:.1%})"
    return f"| {name} | {plain:.0f} | {slowdown} | {save:.1f} | {background:.1f} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="other checkouts to compare with")
    parser.add_argument("--turns", type=int, default=40, help="how many turns each takes")
    options = parser.parse_args(arguments)
    if options.turns < 2:
        parser.error("--turns must be at least 2.")
    checkouts = [Path(__file__).parents[1], *options.others]
    if strangers := [one for one in checkouts if not (one / "wdcp").is_dir()]:
        parser.error(f"{strangers[0]} is not a checkout of wdcp.")
    print("| Checkout | Step, ms | Slowdown (quartiles) | save(), CPU ms | Background, CPU ms |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for checkout, turns in zip(checkouts, measure(checkouts, options.turns), strict=True):
        print(table_row(str(checkout), turns))


if __name__ == "__main__":
    main()
