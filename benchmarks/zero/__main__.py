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
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import wdcp
from benchmarks.memory import memory, reset_peak
from benchmarks.zero import jobs, sizes

_HEADER = """\
| Stage | Adam | State | `save_checkpoint` | wdcp | Share | Added by a save | Added by a resume \
| Delta ratio | Against one process |
| ---: | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |"""
# A run's first saves allocate buffers, and search for the optimizer's arithmetic.
_WARM_UP = 3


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


def _measure(stage: int, fused: bool, folder: Path, options: argparse.Namespace) -> str:
    config = jobs.configuration(stage, fused=fused)
    engine, url = jobs.gpt_engine(config, options.width, options.layers), folder / "run"
    # Each save has a new name, as in a real run. Overwriting a file makes some systems flush it.
    own_save = partial(engine.save_checkpoint, folder / "own")
    theirs = _stall(engine, lambda step: own_save(str(step)), lambda: None, options.saves)
    window = _WARM_UP + options.saves
    with wdcp.Checkpointer(url, {"engine": engine}, window=window) as checkpoints:
        ours = _stall(engine, checkpoints.save, checkpoints.wait, options.saves)
    with wdcp.Checkpointer(folder / "memory", {"engine": engine}) as checkpoints:
        saving = _added_memory(lambda: [checkpoints.save(step).result() for step in (1, 2, 3)])
    with wdcp.Checkpointer(url, {"engine": engine}) as checkpoints:
        resuming = _added_memory(checkpoints.resume)
    state = 12 * sum(getattr(one, "ds_numel", one.numel()) for one in engine.parameters())
    engine.destroy()
    if dist.get_rank():
        return ""
    return (
        f"| {stage} | {'FusedAdam' if fused else 'torch'} | {state / 1e6:.0f} MB "
        f"| {theirs * 1e3:.0f} ms | {ours * 1e3:.0f} ms | {ours / theirs:.2f} "
        f"| {saving / 1e6:.0f} MB | {resuming / 1e6:.0f} MB | {sizes.delta_ratio(url):.1f}x "
        f"| {sizes.against_one_process(url, folder / 'alone'):.3f} |"
    )


def _run_rank(options: argparse.Namespace) -> None:
    jobs.prepare_cpu()
    dist.init_process_group("gloo")
    rows = [_HEADER]
    for stage in options.stages:
        for adam in options.adams:
            with tempfile.TemporaryDirectory(dir=options.folder) as own:
                folders = [own]
                dist.broadcast_object_list(folders)
                rows.append(_measure(stage, adam == "fused", Path(folders[0]), options))
                dist.barrier()
    if not dist.get_rank():
        print(*rows, sep="\n", flush=True)
    os._exit(0)  # gloo now and then aborts at a normal exit.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--saves", type=int, default=7)
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--adams", nargs="+", choices=["torch", "fused"], default=["torch", "fused"]
    )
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
