"""The codec alone, on real training: `python -m benchmarks.codec [RECIPE ...]`.

Rates are GB of state a second, hashing included. Every delta is decoded and checked.
"""

import statistics
import sys
import time
from collections import defaultdict
from functools import partial

from benchmarks.workloads import RECIPES, Training
from wdcp.codec import chunks
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.format.dtypes import Words
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import Pieces
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.snapshots import SnapshotPool

THREADS = (1, 2)


def encoder_for(step: int, snapshot: Snapshot, parent: Parent, workers: Workers) -> PartEncoder:
    return PartEncoder(part_name(SaveId(0, "0" * 16, step), 0, 0), snapshot, parent, workers)


def time_encoding(part: PartEncoder) -> float:
    started = time.perf_counter()
    for _ in part:
        pass
    return time.perf_counter() - started


def time_decoding(part: PartEncoder, data: bytes, old: Snapshot, workers: Workers) -> float:
    state = {
        pieces: [one.copy() for one in old.bundles.get(pieces, arrays).words]
        for pieces, arrays in part.snapshot.bundles.items()
    }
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
    seconds, ratios = defaultdict(list), []
    for step in range(1, steps + 1):
        run.step()
        snapshots.set_parent(Parent(part.chunks, {}, part.name, old.bundles), part.changed())
        new, parent, _ = snapshots.take(Flattener(run.state))
        for threads, workers in pools.items():
            seconds[f"encode x{threads}"].append(
                time_encoding(encoder_for(step, new, parent, workers))
            )
        part = encoder_for(step, new, parent, pools[1])
        data = b"".join(part)
        for threads, workers in pools.items():
            seconds[f"decode x{threads}"].append(time_decoding(part, data, old, workers))
        old = new
        ratios.append(new.nbytes / len(data))
    rates = {name: old.nbytes / statistics.median(times) / 1e9 for name, times in seconds.items()}
    return {"ratio": statistics.median(ratios), **rates}


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        figures = "  ".join(f"{what} {value:5.2f}" for what, value in measure(name).items())
        print(f"{name:22}{figures}", flush=True)
