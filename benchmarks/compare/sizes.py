"""Bytes sent and stored at each interval, bases included."""

from pathlib import Path
from typing import Any

from benchmarks.compare.jobs import Job
from benchmarks.compare.savers import Wdcp, XorZstd
from benchmarks.servers import Server

INTERVALS = (1, 10, 50)
CHAIN = 17


def measure(job: Job, folder: Path, server: Server, steps: int, **options: Any) -> dict[str, Any]:
    """Train, and leave the runs `every-1` and `served` behind to be restored."""
    served = Wdcp(job.state, folder, server.url("served"), **options)
    runs = {
        n: Wdcp(job.state, folder / f"every-{n}", window=2 * CHAIN, **options) for n in INTERVALS
    }
    xors = {n: XorZstd(job.state, folder / f"xor-{n}") for n in INTERVALS}
    weights = {
        name: one for name, one in job.state["model"].named_parameters() if one.requires_grad
    }
    alone = Wdcp(job.state | {"model": weights}, folder / "trained-only") if options else None

    added: dict[str, list[int]] = {}

    def save(name: str, saver: Wdcp, step: int) -> None:
        before = saver.checkpoints.stats.stored_bytes
        saver.save(step)
        saver.wait()
        added.setdefault(name, []).append(saver.checkpoints.stats.stored_bytes - before)

    for step in range(steps):
        job.step()
        save("served", served, step)
        if alone:
            save("trained-only", alone, step)
        for interval in (n for n in INTERVALS if step % n == 0):
            save(f"every-{interval}", runs[interval], step)
        # XOR is slow, and one delta at each interval is enough.
        for interval in (n for n in INTERVALS if step in (0, n)):
            xors[interval].save(step)
            xors[interval].tidy()

    stats = served.checkpoints.stats
    for saver in filter(None, (served, alone, *runs.values())):
        saver.close()
    return {
        "state_bytes": stats.state_bytes,
        "added": added,
        "sent_per_save": stats.sent_bytes / stats.saves,
        "xor": {str(n): saver.size() for n, saver in xors.items()},
    }
