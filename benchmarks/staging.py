"""Times a loop that stages its saves for a slow or unreachable bucket, against a local folder.

An upload goes on across steps, so the cases cannot take turns. Each runs for many steps, and the
local folder runs both first and last, which shows how far the machine's speed has drifted.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import wdcp
from benchmarks.compare.sizes import CHAIN
from benchmarks.finish.processes import Pipe, forked, preload
from benchmarks.overhead import STEADY_ALLOCATOR, cpu_seconds
from benchmarks.servers import loopback_bucket
from benchmarks.slow_link import SlowLink
from benchmarks.workloads import Training

_WARM_UP_STEPS = 3


class Loop(NamedTuple):
    """The mean seconds and bytes of a step that is saved."""

    seconds: float
    # The training thread's CPU time in the step itself.
    computing: float
    stored_bytes: float
    # How many steps the URL was behind when the loop ended.
    lag: int


def _train(parent: Pipe, options: argparse.Namespace, url: str, staging: Path | None) -> None:
    """Warm up, wait for the parent's word, and send it the timed loop. Then close the run."""
    job = Training("amp-clip", options.width, options.layers, batch=8)
    last = _WARM_UP_STEPS + options.steps
    with wdcp.Checkpointer(url, job.state, staging=staging) as checkpoints:

        def train(step: int) -> float:
            computing = cpu_seconds(job.step)
            checkpoints.save(step + 1)
            return computing

        for step in range(_WARM_UP_STEPS):
            train(step)
        checkpoints.wait()
        parent.send("ready")
        parent.recv()

        started = time.perf_counter()
        computing = sum(train(step) for step in range(_WARM_UP_STEPS, last))
        seconds, stats = time.perf_counter() - started, checkpoints.stats
        lag = last - (checkpoints.durable_step or 0)
        stored = stats.stored_bytes / stats.saves
        parent.send(Loop(seconds / options.steps, computing / options.steps, stored, lag))
    parent.send(checkpoints.durable_step == last)


def _measure(
    options: argparse.Namespace,
    url: str,
    staging: Path | None = None,
    outage: SlowLink | None = None,
) -> Loop:
    with forked(_train, options, url, staging) as trainer:
        trainer.recv()
        if outage:
            outage.down = True
        trainer.send("go")
        loop = Loop(*trainer.recv())
        if outage:
            outage.down = False
        if not trainer.recv():
            raise RuntimeError(f"The last step did not reach {url}.")
    return loop


def table_row(name: str, loop: Loop, local: Loop) -> str:
    raw = loop.seconds / local.seconds
    adjusted = raw / (loop.computing / local.computing)
    return f"| {name} | {1000 * loop.seconds:.1f} | {raw:.3f} | {adjusted:.3f} | {loop.lag} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8 * CHAIN, help="timed steps in each case")
    parser.add_argument("--width", type=int, default=156, help="the model's width")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--share", type=float, default=0.1, help="what the slow link can carry")
    options = parser.parse_args()
    if options.steps < 1 or options.share <= 0:
        parser.error("--steps and --share must be positive.")
    os.environ.update(STEADY_ALLOCATOR)
    preload("benchmarks.overhead")
    with tempfile.TemporaryDirectory() as name, loopback_bucket() as bucket:
        folder, server = Path(name), os.environ["AWS_ENDPOINT_URL"]
        local = _measure(options, str(folder / "first"))
        produced = local.stored_bytes / local.seconds
        print(f"The loop stores {produced / 1e6:.1f} MB/s.\n")
        print("| Saving to | Step, ms | Over a folder | Adjusted for drift | Steps behind |")
        print("| --- | ---: | ---: | ---: | ---: |")
        print(table_row("a local folder", local, local), flush=True)
        with SlowLink(server, options.share * produced) as link:
            os.environ["AWS_ENDPOINT_URL"] = f"http://{link.address}"
            slow = _measure(options, f"{bucket}/slow", folder / "staging")
        print(table_row(f"staging, the link carries {options.share:.0%}", slow, local), flush=True)
        with SlowLink(server, 10 * produced) as link:
            os.environ["AWS_ENDPOINT_URL"] = f"http://{link.address}"
            down = _measure(options, f"{bucket}/down", folder / "staging", outage=link)
        outage = f"staging, the link is down for {down.seconds * options.steps:.0f} s"
        print(table_row(outage, down, local), flush=True)
        print(table_row("a local folder again", _measure(options, str(folder / "last")), local))


if __name__ == "__main__":
    main()
