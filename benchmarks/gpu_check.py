"""Checks wdcp on a GPU: `python -m benchmarks.gpu_check [PATTERN ...]`.

It runs the CUDA tests, and then trains a GPT with each optimizer kernel and precision. Without a
GPU it runs the same code on the CPU, with a tiny model. It needs no network, and wdcp need not be
installed: run it from the root of the repository, with a Python that has wdcp's dependencies,
torch, safetensors and pytest. It exits with 1 if anything fails, differs or runs out of time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import xxhash

import wdcp
from benchmarks.compare.savers import AsyncDcp, Saver, Wdcp, flat_tensors
from benchmarks.compare.training_cost import timed
from benchmarks.workloads import ADAM_L2, ADAMW, SGD, Recipe, Training, WidenMatmul
from wdcp.cli.demo.model import next_byte_loss, random_rows

OPTIMIZERS = {"adamw": ADAMW, "adam": ADAM_L2, "sgd": SGD}
KERNELS = {
    "for-loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "capturable": {"foreach": True, "capturable": True},
}
PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {},
    "autocast": {"autocast": torch.bfloat16},
    "bfloat16": {"dtype": torch.bfloat16},
}
RECIPES = {
    f"{optimizer}/{kernel}/{precision}": Recipe(partial(factory, **options), **settings)
    for precision, settings in PRECISIONS.items()
    for optimizer, factory in OPTIMIZERS.items()
    for kernel, options in KERNELS.items()
    if (optimizer, kernel) != ("sgd", "capturable")  # torch has no such kernel.
}
SAVERS: dict[str, Callable[[dict[str, Any], Path], Saver]] = {
    "wdcp": Wdcp,
    "overlap=True": partial(Wdcp, overlap=True),
    "async_save": AsyncDcp,
}
# torch 2.13's CPU kernel skips most elements, and leaves their momentum uninitialised.
_BROKEN_ON_CPU = "sgd/fused/bfloat16"
# No recipe starts after this, so that the whole check ends within ten minutes.
_LAST_START_SECONDS = 510
_TESTS_SECONDS = 180
_LEGEND = """\
loads     The last delta is read back with every bit that was saved.
resumes   A run that resumes from it goes on to the same bits as the unbroken run.
ratio     The state's size over a delta's, with a save at every step.
Then, for each saver: how long a save stalls the loop once the one before it is stored, and how
much longer training takes with a save at every step.
"""


class Size(NamedTuple):
    width: int
    layers: int
    batch: int
    warm_up_steps: int
    # How many saves each figure is taken from.
    saves: int


SIZES = {"cuda": Size(768, 4, 256, 20, 3), "cpu": Size(32, 1, 2, 3, 2)}


class Job(Training):
    """The benchmarks' GPT on any device. A step returns only when the device has finished it."""

    def __init__(self, recipe: Recipe, device: str, seed: int = 0) -> None:
        self.device, self.size = device, SIZES[device]
        width, layers, batch, *_ = self.size
        super().__init__(recipe, width, layers, batch, seed, wrap=lambda model: model.to(device))

    def step(self) -> float:
        autocast = self.recipe.autocast
        is_short = autocast or self.recipe.dtype != torch.float32
        self.model.zero_grad()
        rows = random_rows(self.batch, self.context).to(self.device)
        with WidenMatmul() if is_short and self.device == "cpu" else nullcontext():
            with torch.autocast(self.device, autocast, enabled=bool(autocast)):
                logits = self.model(rows[:, :-1])
            loss = next_byte_loss(logits, rows)
            loss.backward()
        self._update()
        return loss.item()


class Deltas(NamedTuple):
    loads: bool
    resumes: bool
    ratio: float
    state_bytes: int
    why_not_predicted: str | None


def digests(state: Any) -> dict[str, bytes]:
    """Hash the bits of each tensor in a live or a loaded state."""
    return {
        name: xxhash.xxh3_128_digest(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        for name, tensor in flat_tensors(state).items()
    }


def check_deltas(job: Job, run: Path) -> Deltas:
    """Save a base and some deltas, and then load and resume from the last of them."""
    with wdcp.Checkpointer(run, job.state) as checkpoints:
        checkpoints.save(0).result()
        base_bytes = checkpoints.stats.stored_bytes
        for step in range(1, job.size.saves + 1):
            job.step()
            checkpoints.save(step).result()
        stats = checkpoints.stats
    loads = digests(wdcp.load(run)) == digests(job.state)
    job.step()
    resumed = Job(job.recipe, job.device, seed=1)
    with wdcp.Checkpointer(run, resumed.state) as checkpoints:
        checkpoints.resume()
    resumed.step()
    resumes = digests(resumed.state) == digests(job.state)
    ratio = stats.state_bytes * job.size.saves / (stats.stored_bytes - base_bytes)
    return Deltas(loads, resumes, ratio, stats.state_bytes, stats.why_not_predicted)


def time_saver(job: Job, saver: Saver) -> tuple[float, float]:
    """Return the seconds that a save stalls the loop, and those of a step with its save."""
    count, stalls = job.size.saves, []
    for step in range(count + 2):
        stalls.append(timed(saver.save, step))
        job.step()
        saver.wait()
    # Each timed save must wait for the one before it, as it would in a long run.
    saver.save(count + 2)
    started = time.perf_counter()
    for step in range(count + 3, 2 * count + 3):
        job.step()
        saver.save(step)
    # The first two saves allocate buffers.
    return median(stalls[2:]), (time.perf_counter() - started) / count


def check_recipe(name: str, device: str, folder: Path) -> bool:
    """Print one row of the table, and return whether the recipe was exact."""
    job = Job(RECIPES[name], device)
    for _ in range(job.size.warm_up_steps):
        job.step()
    deltas = check_deltas(job, folder / "deltas")
    step = median(timed(job.step) for _ in range(job.size.saves))
    cells = ["exact" if same else "DIFFERS" for same in (deltas.loads, deltas.resumes)]
    cells += f"{deltas.ratio:.2f}x", f"{deltas.state_bytes / 1e6:.1f}", f"{step * 1e3:.1f}"
    costs = []
    for number, make in enumerate(SAVERS.values()):
        with closing(make(job.state, folder / f"saver{number}")) as saver:
            stall, saving_step = time_saver(job, saver)
        costs.append(f"{stall * 1e3:.1f} ms {saving_step / step - 1:+7.0%}")
    print_row(name, cells, costs)
    if deltas.why_not_predicted:
        print(f"  Not predicted: {deltas.why_not_predicted}")
    return deltas.loads and deltas.resumes


def print_row(name: str, cells: Sequence[str], costs: Sequence[str]) -> None:
    print(name.ljust(25), *(one.rjust(8) for one in cells), *(one.rjust(19) for one in costs))
    sys.stdout.flush()


@contextmanager
def torch_settings(device: str) -> Iterator[None]:
    """Make training repeatable, and let a CPU run the arithmetic of the capturable kernel."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    adam = sys.modules[torch.optim.Adam.__module__]
    with (
        warnings.catch_warnings(),
        mock.patch.object(adam, "_get_capturable_supported_devices", return_value=[device]),
    ):
        warnings.filterwarnings("ignore", ".*(capturable=True|torch.distributed is )")
        _set_deterministic(True)
        try:
            yield
        finally:
            _set_deterministic(False)


def _set_deterministic(enabled: bool) -> None:
    torch.use_deterministic_algorithms(enabled)
    # That mode also fills each new tensor with NaN, which would slow every saver that allocates.
    torch.utils.deterministic.fill_uninitialized_memory = not enabled  # type: ignore[attr-defined]


def run_tests() -> bool:
    # The suite's `conftest.py` needs the server's dependencies, which these tests do not.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "tests/training/gpu"]
    try:
        done = subprocess.run(command, cwd=Path(__file__).parents[1], timeout=_TESTS_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"The tests did not end within {_TESTS_SECONDS} s.")
        return False
    return done.returncode == 0


def main(arguments: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'adamw/fused/*'")
    parser.add_argument("--no-tests", action="store_true", help="print only the table")
    parser.add_argument("--folder", help="where to save (default: the temporary folder)")
    options = parser.parse_args(arguments)
    names = [name for name in RECIPES if any(fnmatchcase(name, one) for one in options.patterns)]
    if not names:
        parser.error(f"No recipe matches. They are: {', '.join(RECIPES)}.")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else "the CPU. There is NO GPU, so the model is tiny and the figures say nothing of one"
    )
    print(f"Running torch {torch.__version__} on {where}.", flush=True)
    failed = [] if options.no_tests or run_tests() else ["the tests"]
    print(f"\n{_LEGEND}")
    print_row("", ["loads", "resumes", "ratio", "state MB", "step ms"], [*SAVERS])
    with torch_settings(device):
        for name in names:
            if (name, device) == (_BROKEN_ON_CPU, "cpu"):
                print(f"{name} is not run, because torch's CPU kernel for it is broken.")
                continue
            if time.monotonic() - started > _LAST_START_SECONDS:
                failed.append(f"{name} (no time was left)")
                continue
            try:
                with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                    is_exact = check_recipe(name, device, Path(folder))
            except Exception:  # Time on a GPU is scarce, so the other recipes still run.
                traceback.print_exc()
                is_exact = False
            failed += [] if is_exact else [name]
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Everything passed"
    print(f"\n{verdict}, on {device}, in {time.monotonic() - started:.0f} s.")
    return int(bool(failed))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        torch.set_num_threads(1)  # More threads only slow a tiny model.
    sys.exit(main())
