"""Restore times, each in a process that has imported its libraries and done nothing else."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.compare.savers import apply_xor
from benchmarks.compare.sizes import CHAIN
from benchmarks.compare.training_cost import timed
from benchmarks.servers import Server
from wdcp import load

TABLED_DEPTHS = ("depth 0", "depth 8", "depth 16")
_REPEATS = 3
_PEAK = (
    "import atexit, runpy; from benchmarks.memory import print_peak; atexit.register(print_peak);"
)


def _load_safetensors(path: Path) -> None:
    for tensor in safetensors.torch.load_file(path).values():
        tensor.clone()  # It only maps the file.


def _load_dcp(path: Path) -> None:
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    into = {
        name: torch.empty(one.size, dtype=one.properties.dtype)
        for name, one in stored.items()
        if isinstance(one, dcp.TensorStorageMetadata)
    }
    dcp.load(into, checkpoint_id=path, no_dist=True)


def _timed_on_all_cores(function: Callable[..., object], *arguments: object) -> float:
    os.environ.pop("WDCP_THREADS", None)
    kept = []  # Freeing the result is no part of restoring it.
    return timed(lambda: kept.append(function(*arguments)))


def measure(folder: Path, server: Server, newest: int) -> dict[str, Any]:
    base = (newest + 1) // CHAIN * CHAIN - CHAIN
    calls: dict[str, tuple[Any, ...]] = {
        "torch.save": (torch.load, folder / "torch.save"),
        "safetensors": (_load_safetensors, folder / "safetensors"),
        "dcp.save": (_load_dcp, folder / "dcp.save"),
        "XOR + zstd, each delta": (apply_xor, folder / "xor-1"),
        "cache": (load, server.url("served")),
        **{f"depth {n}": (load, folder / "every-1", base + n) for n in range(CHAIN)},
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "wdcp.training.adapters.torch"])
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for repeat in range(_REPEATS):
        for name, call in calls.items():
            if repeat and name.startswith("depth") and name not in TABLED_DEPTHS:
                continue
            with context.Pool(1) as pool:
                seconds[name].append(pool.apply(_timed_on_all_cores, call))
    return {name: median(found) for name, found in seconds.items()}


def command_peak(*arguments: str | Path) -> int:
    """The peak memory of a `wdcp` command."""
    script = f"{_PEAK} runpy.run_module('wdcp')"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])
