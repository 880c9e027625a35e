"""The codec alone, on real training: `python -m benchmarks.codec [--against PATH] [RECIPE ...]`.

Rates are GB of state a second, with hashing and the search for a predictor. Each is the median over
the steps. Every delta is decoded and checked.

With `--against`, this checkout and the one at PATH each run their own copy of this benchmark. They
take turns, one training step each, so that other load on the machine slows both alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.workloads import RECIPES, Training
from wdcp.codec import chunks
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.planning import Planner
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.format.dtypes import Words
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import Pieces
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.snapshots import SnapshotPool

THREADS = (1, 2)
# This runs in each checkout, so it uses only names that every version of the benchmark has.
_MEASURE_IN_TURNS = """
import json, sys
from benchmarks.codec import Training, measure

def step_in_turn(run, step=Training.step):
    print({}, flush=True)
    input()
    return step(run)

Training.step = step_in_turn
input()
print(json.dumps(measure(sys.argv[1], warm_up=40, steps=int(sys.argv[2]))))
"""


def encoder_for(
    step: int, snapshot: Snapshot, parent: Parent, workers: Workers, planner: Planner | None = None
) -> PartEncoder:
    name = part_name(SaveId(0, "0" * 16, step), 0, 0)
    return PartEncoder(name, snapshot, parent, workers, planner)


def time_encoding(part: PartEncoder) -> float:
    started = time.perf_counter()
    for _ in part:
        pass
    return time.perf_counter() - started


def time_decoding(part: PartEncoder, data: bytes, old: Snapshot, workers: Workers) -> float:
    # A piece may have moved to another bundle since the old snapshot.
    before = {
        piece: words
        for snapshot in (part.snapshot, old)
        for pieces, arrays in snapshot.bundles.items()
        for piece, words in zip(pieces, arrays.words, strict=True)
    }
    state = {pieces: [before[one].copy() for one in pieces] for pieces in part.snapshot.bundles}
    started = time.perf_counter()
    task = partial(_decode, part, memoryview(data), state)
    for _ in workers.map(task, batches(state, CHUNK_ELEMENTS)):
        pass
    return time.perf_counter() - started


def _decode(
    part: PartEncoder, data: memoryview, state: dict[Pieces, list[Words]], batch: list[Span]
) -> None:
    for pieces, numbers in batch:
        for number in numbers:
            record, start = part.chunks[pieces][number], number * CHUNK_ELEMENTS
            words = chunks.cut(pieces, state[pieces], start, start + CHUNK_ELEMENTS)
            if record.part == part.name:
                chunks.decode(record.recipe, data[record.offset :][: record.size], words)
            if chunks.digest(words) != record.digest:
                raise AssertionError(f"{pieces[0].name} decodes to the wrong bits")


def measure(recipe: str, warm_up: int = 40, steps: int = 8) -> dict[str, float]:
    run, snapshots = Training(recipe, width=512, layers=2), SnapshotPool()
    for _ in range(warm_up):
        run.step()
    pools = {threads: Workers(threads) for threads in THREADS}
    old = snapshots.take(Flattener(run.state))[0]
    part = encoder_for(0, old, Parent(), pools[1])
    time_encoding(part)
    # Each series of deltas has its own planner, which lasts from save to save as in a real run.
    planner, planners = Planner(), {threads: Planner() for threads in THREADS}
    seconds, ratios = defaultdict(list), []
    for step in range(1, steps + 1):
        run.step()
        snapshots.set_parent(Parent(part.chunks, {}, part.name, old.bundles), part.changed())
        new, parent, _ = snapshots.take(Flattener(run.state))
        for threads, workers in pools.items():
            seconds[f"encode x{threads}"].append(
                time_encoding(encoder_for(step, new, parent, workers, planners[threads]))
            )
        part = encoder_for(step, new, parent, pools[1], planner)
        data = b"".join(part)
        for threads, workers in pools.items():
            seconds[f"decode x{threads}"].append(time_decoding(part, data, old, workers))
        old = new
        ratios.append(new.nbytes / len(data))
    rates = {name: old.nbytes / statistics.median(times) / 1e9 for name, times in seconds.items()}
    return {"ratio": statistics.median(ratios), **rates}


def compare(recipe: str, steps: int, other: Path) -> list[dict[str, float]]:
    """Return the figures of this checkout and of the other."""
    with ExitStack() as stack:
        sides = [
            stack.enter_context(_start(checkout.resolve(), recipe, steps))
            for checkout in (Path(__file__).parents[1], other)
        ]
        while True:
            replies = [_give_turn(side) for side in sides]
            if all(replies):
                return replies


def _start(checkout: Path, recipe: str, steps: int) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-c", _MEASURE_IN_TURNS, recipe, str(steps)],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _give_turn(side: subprocess.Popen[str]) -> dict[str, float]:
    """Let a checkout run until its next step. Return its figures, which are empty until the end."""
    assert side.stdout is not None
    print(file=side.stdin, flush=True)
    if not (reply := side.stdout.readline()):
        raise SystemExit("One checkout's benchmark ended early. Its error is above.")
    return dict(json.loads(reply))


def _show(title: str, figures: dict[str, float]) -> None:
    columns = "  ".join(f"{what} {value:6.3f}" for what, value in figures.items())
    print(f"{title:22}{columns}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), metavar="RECIPE")
    parser.add_argument("--steps", type=int, default=8, help="how many deltas to measure")
    parser.add_argument("--against", type=Path, metavar="PATH", help="a checkout to compare with")
    options = parser.parse_args()
    if unknown := set(options.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {min(unknown)!r}; choose from {', '.join(RECIPES)}")
    if options.against and not (options.against / "benchmarks/codec.py").is_file():
        parser.error(f"{options.against} is not a checkout of wdcp")
    for recipe in options.recipes:
        if options.against:
            ours, theirs = compare(recipe, options.steps, options.against)
            _show(recipe, ours)
            _show("  other checkout", theirs)
            _show("  this over other", {what: ours[what] / theirs[what] for what in ours})
        else:
            _show(recipe, measure(recipe, steps=options.steps))


if __name__ == "__main__":
    main()
