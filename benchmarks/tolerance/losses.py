"""Held-out loss after resuming again and again from approximate checkpoints."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import wdcp
from benchmarks.tolerance.jobs import JOBS
from benchmarks.tolerance.sizes import newest_ratio

RESUMES = 20
ORDERS = (1, 2, 3)


@dataclass(frozen=True)
class Outcome:
    job: str
    order: int
    # 0 for an unbroken run, which has no ratio.
    tolerance: float
    loss: float
    ratio: float = 0.0


def prepare() -> None:
    """Train on one thread, and leave out the warning that each approximate resume gives."""
    torch.set_num_threads(1)
    logging.getLogger("wdcp").setLevel(logging.ERROR)


def train(name: str, order: int, tolerance: float) -> Outcome:
    job, sizes = JOBS[name](), []
    torch.manual_seed(order)
    # A base is exact, so there must be none after the first.
    options: dict[str, Any] = {"tolerance": tolerance, "max_replay": RESUMES, "window": 1}
    with (
        tempfile.TemporaryDirectory() as folder,
        wdcp.Checkpointer(folder, job.state, **options) as saves,
    ):
        job.step()
        saves.save(1)
        for step in range(1, RESUMES * job.every + 1, job.every):
            for _ in range(job.every):
                job.step()
            if tolerance:
                saves.save(step + job.every)
                saves.resume()
                sizes.append(1 / newest_ratio(folder))
    return Outcome(name, order, tolerance, job.held_out_loss(), 1 / fmean(sizes) if sizes else 0)


def plot(outcomes: list[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    jobs = list(dict.fromkeys(one.job for one in outcomes))
    figure = Figure(figsize=(5 * len(jobs), 3.6), layout="constrained")
    for job, axes in zip(jobs, figure.subplots(1, len(jobs), squeeze=False)[0], strict=True):
        unbroken = [one.loss for one in outcomes if one.job == job and not one.tolerance]
        axes.axhspan(min(unbroken), max(unbroken), color="0.88", label="unbroken, three orders")
        for order in ORDERS:
            own = [one for one in outcomes if (one.job, one.order) == (job, order)]
            if resumed := sorted((one.ratio, one.loss, one.tolerance) for one in own if one.ratio):
                ratios, losses, _ = zip(*resumed, strict=True)
                (line,) = axes.plot(ratios, losses, "o-", label=f"{RESUMES} resumes, order {order}")
                for one in (one for one in own if not one.tolerance):
                    axes.axhline(one.loss, color=line.get_color(), linestyle=":", linewidth=1)
                for ratio, loss, tolerance in resumed if order == ORDERS[0] else ():
                    axes.annotate(
                        f"{tolerance:g}", (ratio, loss), (-8, 7), textcoords="offset points"
                    )
        axes.set(title=job, xscale="log", xlabel="State over delta", ylabel="Held-out loss")
        axes.set_xticks([10, 20, 50, 100], ["10", "20", "50", "100"])
        axes.set_xticks([], minor=True)
        axes.margins(0.1)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)
