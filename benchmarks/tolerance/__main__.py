import json
import logging
from dataclasses import asdict
from pathlib import Path

import torch
import typer

from benchmarks.tolerance import losses, sizes
from benchmarks.tolerance.jobs import JOBS
from benchmarks.workloads import RECIPES, Training

app = typer.Typer(add_completion=False)


@app.command()
def size(job: str, tolerance: float = 0.25, steps: int = 600) -> None:
    """Deltas at several intervals, for a job or for a recipe of the GPT."""
    training = Training(job) if job in RECIPES else JOBS[job]()
    for every, ratio in sizes.ratios(training, tolerance, steps).items():
        print(f"{job}, {every} steps apart: {ratio:.1f}x")


@app.command()
def speed(tolerance: float = 0.25) -> None:
    """Encoding, beside the exact path."""
    for name, rate in sizes.speeds(tolerance).items():
        print(f"{name}: {rate:.2f} GB/s")


@app.command()
def loss(job: str, order: int, tolerances: list[float]) -> None:
    """Print a line of JSON for each tolerance. 0 is an unbroken run."""
    for tolerance in tolerances:
        print(json.dumps(asdict(losses.train(job, order, tolerance))), flush=True)


@app.command()
def plot(lines: Path, output: Path) -> None:
    """Plot what `loss` printed."""
    losses.plot([losses.Outcome(**json.loads(one)) for one in lines.open()], output)


torch.set_num_threads(1)
logging.getLogger("wdcp").setLevel(logging.ERROR)
app()
