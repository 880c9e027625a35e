"""Measures a server under many trainers and readers, and its upload throughput.

python -m benchmarks.load --megabytes 8
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.load import crowd, ingest

MB = 1_000_000


def show_crowd(load: crowd.Load, seen: crowd.Outcome) -> None:
    saves = load.trainers * load.steps
    print(
        f"{load.trainers} trainers of {load.state_bytes / MB:g} MB and {load.readers} readers: "
        f"{saves} saves and {seen.loads} loads in {seen.seconds:.1f} s"
    )
    print(f"  runs verified: {seen.verified} of {load.trainers}")
    print(f"  errors, counting those that a retry hid: {sum(seen.errors.values())}")
    for error, count in seen.errors.items():
        print(f"    {count} x {error}")
    print(f"  deltas sent again as bases, because their cached state was dropped: {seen.resent}")
    print("The server's memory, in MB")
    for what, size in {
        "states of all trainers": load.trainers * load.state_bytes,
        "--memory": load.budget,
        "most of that seen in use": seen.most_reserved,
        "fixed overhead: the process after one small run": seen.at_rest,
        "peak of the process": seen.peak,
        "peak, less --memory and the fixed overhead": seen.peak - load.budget - seen.at_rest,
    }.items():
        print(f"  {what:50}{size / MB:7.0f}", flush=True)


def show_ingest(turns: list[ingest.Turn], size: int) -> None:
    print(f"Ingest without the cache, in MB/s: medians of {len(turns)} turns of {size / MB:g} MB")
    print(f"  {'bare gRPC stream':50}{median(turn.stream for turn in turns) / MB:7.0f}")
    print(f"  {'bare synced write':50}{median(turn.write for turn in turns) / MB:7.0f}")
    print(f"  {'wdcp':50}{median(turn.wdcp for turn in turns) / MB:7.0f}")
    ratios = sorted(turn.wdcp / min(turn.stream, turn.write) for turn in turns)
    print(
        f"  wdcp over the slower of the two: {median(ratios):.0%} "
        f"(from {ratios[0]:.0%} to {ratios[-1]:.0%}; the target is 70%)"
    )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=8, help="of each trainer's state")
    parser.add_argument("--trainers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    given = parser.parse_args(arguments)
    if min(given.trainers, given.steps, given.megabytes * 1000) < 1:
        parser.error("It takes at least one trainer, one step and 0.001 megabytes.")
    load = crowd.Load(given.trainers, given.steps, int(given.megabytes * MB))
    with tempfile.TemporaryDirectory(prefix="wdcp-load-", dir=given.folder) as root:
        size = load.trainers * load.state_bytes
        show_ingest(ingest.measure(Path(root, "ingest"), size), size)
        seen = crowd.measure(Path(root, "crowd"), load)
        show_crowd(load, seen)
    failed = seen.errors or seen.verified < load.trainers or seen.most_reserved > load.budget
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
