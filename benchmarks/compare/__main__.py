"""`python -m benchmarks.compare [JOB ...]` prints its tables, and draws the plot in `docs/`."""

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import wdcp
from benchmarks.compare import report, restores, savers, sizes, training_cost
from benchmarks.compare.jobs import JOBS, Job
from benchmarks.memory import memory
from benchmarks.servers import Server

_RESULTS = Path("build/bench")
# Steps of warm-up, rounds of timed saves, and chains of saves whose bytes are counted.
_LENGTHS = {
    "gpt-tenth": (20, 9, 12),
    "gpt": (20, 3, 6),
    "distilgpt2": (2, 2, 3),
    "distilgpt2-lora": (2, 1, 3),
}


def _makers(
    job: Job, folder: Path, server: Server, options: dict[str, Any]
) -> dict[str, Callable[[], savers.Saver]]:
    kinds = savers.kinds(server.url("timed"), window=1, **options)
    return {name: partial(kind, job.state, folder / name) for name, kind in kinds.items()}


def _server_peak(job: Job, folder: Path) -> int:
    with Server(folder / "bare", "--memory", "0") as server:
        saver = savers.Wdcp(job.state, folder, server.url("run"))
        saver.save(0)
        saver.close()
        wdcp.load(saver.url)
        return memory("VmHWM", server.process.pid)


def _run(name: str, folder: Path) -> dict[str, Any]:
    torch.set_num_threads(1)  # One core trains, and one is spare.
    job, (warm_up, rounds, chains) = JOBS[name](), _LENGTHS[name]
    options: dict[str, Any] = {"frozen": "trust"} if "lora" in name else {}
    steps = chains * sizes.CHAIN
    for _ in range(warm_up):
        job.step()
    with Server(folder / "store") as server:
        step, costs = training_cost.measure(job, _makers(job, folder, server, options), rounds)
        torch.set_num_threads(2)  # Nothing is timed from here on but the restores.
        stored = sizes.measure(job, folder, server, steps, **options)
        restore = restores.measure(folder, server, steps - 1)
    run = folder / "every-1"
    peaks = {
        "verify": restores.command_peak("verify", run),
        "safetensors export": restores.command_peak(
            "restore", run, "-o", folder / "out.safetensors"
        ),
        "server without a cache": _server_peak(job, folder),
    }
    return {"step": step, "costs": costs, "sizes": stored, "restore": restore, "peaks": peaks}


def main(names: list[str]) -> None:
    os.environ["WDCP_THREADS"] = "1"
    warnings.filterwarnings("ignore", module="torch")
    os.environ["PYTHONWARNINGS"] = "ignore"
    _RESULTS.mkdir(parents=True, exist_ok=True)
    for name in names:
        with tempfile.TemporaryDirectory(dir=_RESULTS) as folder:
            (_RESULTS / f"{name}.json").write_text(json.dumps(_run(name, Path(folder).absolute())))
    found = {name: path for name in JOBS if (path := _RESULTS / f"{name}.json").exists()}
    results = {name: json.loads(path.read_text()) for name, path in found.items()}
    print(report.tables(results))
    report.plot(results, Path("docs/performance.png"))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - JOBS.keys() - {"--report"}:
        sys.exit(f"There is no job {min(unknown)}. Choose from {', '.join(JOBS)}.")
    main([] if "--report" in sys.argv else sys.argv[1:] or list(JOBS))
