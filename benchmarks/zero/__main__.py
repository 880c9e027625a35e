"""Stall, memory and size of a DeepSpeed engine's saves: `python -m benchmarks.zero`.

It starts its own CPU ranks, in a network namespace that has nothing but loopback. Both kinds of
save go to the same folder, after each step. A stall is that of the rank that waits longest.
"""

import argparse
import ctypes
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import wdcp
from benchmarks.memory import memory, reset_peak
from benchmarks.zero import jobs, sizes

_STALLS = """\
| Stage | State | `save_checkpoint` | wdcp | wdcp, overlap | Added by saving | Added by a resume |
| ---: | ---: | ---: | ---: | ---: | ---: | ---: |"""
_SIZES = """
| Stage | Adam | State over delta | Bytes over one process's |
| ---: | --- | ---: | ---: |"""
# A run's first two saves allocate its buffers.
_WARM_UP = 2


def _most(value: float) -> float:
    """Return the largest value that any rank has."""
    values = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def _stall(engine: Any, save: Callable[[int], object], wait: Callable[[], object], n: int) -> float:
    """Return the median seconds of a save, in a loop whose steps are long enough to store it."""
    stalls = []
    for _ in range(_WARM_UP + n):
        jobs.step(engine)
        dist.barrier()
        started = time.perf_counter()
        save(engine.global_steps)
        stalls.append(_most(time.perf_counter() - started))
        wait()
    return statistics.median(stalls[_WARM_UP:])


def _added_memory(work: Callable[[], object]) -> float:
    """Return the most that any rank's memory grows by during the work."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak()
    before = memory()
    work()
    return _most(memory("VmHWM") - before)


def _stalls_row(folder: Path, stage: int, options: argparse.Namespace) -> str:
    engine = jobs.gpt_engine(jobs.configuration(stage), options.width, options.layers)
    state, ours = {"engine": engine}, []
    # Each save has a new name, as in a real run. Overwriting a file makes some systems flush it.
    own_save = partial(engine.save_checkpoint, folder / "own")
    theirs = _stall(engine, lambda step: own_save(str(step)), lambda: None, options.saves)
    os.sync()  # Writing those files out would otherwise slow what is timed next.
    for overlap in (False, True):
        with wdcp.Checkpointer(folder / str(overlap), state, overlap=overlap) as checkpoints:
            ours.append(_stall(engine, checkpoints.save, checkpoints.wait, options.saves))
    with wdcp.Checkpointer(folder / "memory", state) as checkpoints:
        saving = _added_memory(lambda: [checkpoints.save(step).result() for step in (1, 2, 3)])
    with wdcp.Checkpointer(folder / "False", state) as checkpoints:
        resuming = _added_memory(checkpoints.resume)
    whole = 12 * sum(getattr(one, "ds_numel", one.numel()) for one in engine.parameters())
    engine.destroy()
    stalls = " | ".join(f"{one * 1e3:.0f} ms ({one / theirs:.2f})" for one in ours)
    return (
        f"| {stage} | {whole / 1e6:.0f} MB | {theirs * 1e3:.0f} ms | {stalls} "
        f"| {saving / 1e6:.0f} MB | {resuming / 1e6:.0f} MB |"
    )


def _sizes_row(folder: Path, stage: int, fused: bool) -> str:
    sizes.save_steps(url := folder / "run", stage, fused=fused, width=256)
    if dist.get_rank():
        return ""
    return (
        f"| {stage} | {'FusedAdam' if fused else 'torch'} | {sizes.delta_ratio(url):.1f} "
        f"| {sizes.against_one_process(url, folder / 'alone'):.3f} |"
    )


def _print_table(header: str, rows: list[Callable[[Path], str]], root: str | None) -> None:
    """Make each row on all ranks, in a folder that they share, and print rank 0's."""
    lines = [header]
    for row in rows:
        with tempfile.TemporaryDirectory(dir=root) as own:
            folders = [own]
            dist.broadcast_object_list(folders)
            lines.append(row(Path(folders[0])))
            dist.barrier()
    if not dist.get_rank():
        print(*lines, sep="\n", flush=True)


def _run_rank(options: argparse.Namespace) -> None:
    jobs.prepare_cpu()
    dist.init_process_group("gloo")
    stages, folder = options.stages, options.folder
    _print_table(_STALLS, [partial(_stalls_row, stage=n, options=options) for n in stages], folder)
    cases = product(stages, (False, True))
    _print_table(_SIZES, [partial(_sizes_row, stage=n, fused=f) for n, f in cases], folder)
    os._exit(0)  # gloo now and then aborts at a normal exit.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--folder", help="where to save, by default the temporary folder")
    options = parser.parse_args()
    if "RANK" in os.environ:
        _run_rank(options)
    command = [
        *(sys.executable, "-m", "tests.isolated", "-m", "torch.distributed.run"),
        *(f"--nproc-per-node={options.ranks}", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
        *("-m", "benchmarks.zero", *sys.argv[1:]),
    ]
    return subprocess.run(command, env=os.environ | jobs.environment()).returncode


if __name__ == "__main__":
    sys.exit(main())
