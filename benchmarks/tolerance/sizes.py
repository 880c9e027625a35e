"""How small approximate deltas are, and how fast they are made."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import wdcp
from benchmarks.codec import encoder_for, time_encoding
from benchmarks.compare.jobs import Job
from benchmarks.workloads import Training
from wdcp.codec.encoder import Parent
from wdcp.codec.quantising import quantise
from wdcp.codec.snapshot import Snapshot
from wdcp.codec.workers import Workers
from wdcp.history import plan
from wdcp.repository.client import Run
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.snapshots import SnapshotPool

INTERVALS = (10, 50, 200)


def newest_ratio(url: str) -> float:
    """The state over all that the newest save stored. That save must be approximate."""
    with Run.open(url) as run:
        catalog = run.head().catalog
    if (newest := catalog.timeline[-1]).exact:
        raise AssertionError(f"step {newest.step} is exact")
    return plan.state_bytes(catalog, newest) / plan.stored_bytes(catalog, newest)


def ratios(
    job: Job, tolerance: float, steps: int, intervals: Sequence[int] = INTERVALS
) -> dict[int, float]:
    """For each interval, over up to 16 deltas that follow a base at step 20."""
    shares: dict[int, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        folders = {every: stack.enter_context(tempfile.TemporaryDirectory()) for every in intervals}
        savers = {
            every: stack.enter_context(wdcp.Checkpointer(folder, job.state, tolerance=tolerance))
            for every, folder in folders.items()
        }
        for step in range(-19, steps + 1):
            job.step()
            for every, saver in savers.items():
                if step % every == 0 and 0 <= step <= 16 * every:
                    saver.save(step).result()
                    shares[every] += [1 / newest_ratio(folders[every])] if step else []
    return {every: 1 / statistics.fmean(values) for every, values in shares.items()}


def speeds(tolerance: float, turns: int = 7) -> dict[str, float]:
    """GB of state a second on one thread, quantising included, in turns within one run."""
    run, seconds = Training("fp32-clip", width=512, layers=2), defaultdict(list)

    def snapshot() -> Snapshot:
        return SnapshotPool().take(Flattener(run.state))[0]

    with Workers(1) as workers:
        for turn in range(-1, turns):
            run.step()
            old = snapshot()
            time_encoding(base := encoder_for(0, old, Parent(), workers))
            parent = Parent(base.chunks, {}, base.name, old.bundles)
            run.step()
            taken = {"exact, 1 apart": time_encoding(encoder_for(1, snapshot(), parent, workers))}
            for _ in range(9):
                run.step()
            new = snapshot()
            taken["exact, 10 apart"] = time_encoding(encoder_for(1, new, parent, workers))
            started = time.perf_counter()
            new = quantise(new, old.bundles, tolerance, workers)
            time_encoding(encoder_for(1, new, parent, workers))
            taken["approximate, 10 apart"] = time.perf_counter() - started
            for name, value in taken.items() if turn >= 0 else ():
                seconds[name].append(value)
    return {name: old.nbytes / statistics.median(times) / 1e9 for name, times in seconds.items()}
