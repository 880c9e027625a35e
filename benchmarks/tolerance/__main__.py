"""What a tolerance gains in size, and costs in loss and speed: `python -m benchmarks.tolerance`."""

import argparse
import multiprocessing
from pathlib import Path

from benchmarks.tolerance import losses, sizes
from benchmarks.tolerance.jobs import JOBS
from benchmarks.workloads import Training

TOLERANCE = 0.25
# Each job and tolerance, with the orders of the data to try. 0 is an unbroken run.
TRAININGS = [
    *((job, tolerance, losses.ORDERS) for job in JOBS for tolerance in (0, 0.25, 0.5)),
    *((job, 2, losses.ORDERS[:1]) for job in JOBS),
    ("scratch", 1, losses.ORDERS),
]


def show_speeds() -> None:
    for name, rate in sizes.speeds(TOLERANCE).items():
        print(f"{name}: {rate:.2f} GB/s", flush=True)


def show_sizes() -> None:
    for name, job, steps in (
        ("GPT", lambda: Training("fp32-clip"), 600),
        ("distilgpt2", JOBS["distilgpt2"], 200),
    ):
        for every, ratio in sizes.ratios(job(), TOLERANCE, steps).items():
            print(f"{name}, {every} steps apart: {ratio:.1f}x", flush=True)


def show_losses(plot: Path | None) -> None:
    runs = [(job, order, tolerance) for job, tolerance, orders in TRAININGS for order in orders]
    # Nothing here is timed, so two can train at once.
    with multiprocessing.get_context("spawn").Pool(2, losses.prepare, maxtasksperchild=1) as pool:
        outcomes = pool.starmap(losses.train, runs, chunksize=1)
    for one in outcomes:
        size = f", state over delta {one.ratio:.1f}" if one.tolerance else ""
        print(f"{one.job} at {one.tolerance}, order {one.order}: loss {one.loss:.4f}{size}")
    if plot:
        losses.plot(outcomes, plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", action="store_true", help="train for the losses instead")
    parser.add_argument("--plot", type=Path, help="where to draw the losses")
    given = parser.parse_args()
    losses.prepare()
    if given.losses:
        show_losses(given.plot)
    else:
        show_speeds()
        show_sizes()


if __name__ == "__main__":
    main()
