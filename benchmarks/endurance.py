"""Does anything grow with a run's age, and do very large states get through a server?

python -m benchmarks.endurance --saves 2000
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import xxhash

import wdcp
from benchmarks.servers import Server
from benchmarks.workloads import Training

SLOW_SAVES, SLOW_SYNC_SECONDS = 100, 0.02
State = dict[str, Any]
Sample = dict[str, float]


def usage(name: str, process: psutil.Process) -> Sample:
    return {
        f"{name} RSS (MiB)": process.memory_info().rss / 2**20,
        f"{name} threads": process.num_threads(),
        f"{name} open files": process.num_fds(),
    }


def long_run(url: str, saves: int, server: Server | None = None) -> list[Sample]:
    """Train and save, with a sample after each step. A save is timed until it is durable."""
    training = Training("fp32", width=32, layers=1, batch=2)
    processes = {"trainer": psutil.Process()}
    if server:
        processes["server"] = psutil.Process(server.process.pid)
    samples = []
    with wdcp.Checkpointer(url, training.state) as checkpoints:
        for step in range(1, saves + 1):
            training.step()
            started = time.perf_counter()
            checkpoints.save(step).result()
            samples.append({"save (ms)": 1000 * (time.perf_counter() - started)})
            for name, process in processes.items():
                samples[-1] |= usage(name, process)
    return samples


def slow_run(folder: str, saves: int) -> list[Sample]:
    """Ask for saves faster than the store can take them. Any backlog would show as memory."""
    training = Training("fp32", width=32, layers=1, batch=2)
    samples = []
    with slow_syncs(), wdcp.Checkpointer(folder, training.state) as checkpoints:
        for _ in checkpoints.steps(saves):
            training.step()
            samples.append(usage("trainer", psutil.Process()))
    return samples


@contextmanager
def slow_syncs(fsync: Callable[[int], None] = os.fsync) -> Iterator[None]:
    def slowly(descriptor: int) -> None:
        time.sleep(SLOW_SYNC_SECONDS)
        fsync(descriptor)

    with mock.patch("os.fsync", slowly):
        yield


def early_and_late(samples: list[Sample]) -> dict[str, tuple[float, float]]:
    """Medians of the second tenth, when the warm-up is over, and of the last."""
    tenth = max(len(samples) // 10, 1)
    early, late = samples[tenth : 2 * tenth], samples[-tenth:]
    return {
        what: (median(one[what] for one in early), median(one[what] for one in late))
        for what in samples[0]
    }


def huge_tensor() -> State:
    """Random, so that the stored part is over 2 GiB as well."""
    words = np.random.default_rng(0).bit_generator.random_raw(int(2.1 * 2**30) // 8)
    return {"huge": torch.from_numpy(words.view(np.int32))}


def many_tensors(count: int = 50_000) -> State:
    rows = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return {"many": {f"layer{at}.weight": row.clone() for at, row in enumerate(rows)}}


def tensors(state: Any) -> list[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        return [state]
    return [tensor for name in sorted(state) for tensor in tensors(state[name])]


def digests(live: list[torch.Tensor]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(tensor.numpy().data) for tensor in live]


def round_trip(url: str, state: State, saves: int) -> Sample:
    """Save, changing every tensor in between; then wipe the state, resume it and compare."""
    seconds, live = {}, tensors(state)
    with wdcp.Checkpointer(url, state) as checkpoints:
        for step in range(1, saves + 1):
            for tensor in live:
                tensor += 1
            started = time.perf_counter()
            checkpoints.save(step).result()
            seconds[f"save {step}"] = time.perf_counter() - started
    expected = digests(live)
    for tensor in live:
        tensor.zero_()
    started = time.perf_counter()
    with wdcp.Checkpointer(url, state) as checkpoints:
        checkpoints.resume()
    seconds["resume"] = time.perf_counter() - started
    if digests(live) != expected:
        raise AssertionError(f"{url} came back with other bits.")
    return seconds


def show_growth(title: str, samples: list[Sample]) -> None:
    print(f"\n{f'{len(samples)} saves {title}':34}{'early':>9}{'late':>9}{'ratio':>7}")
    for what, (early, late) in early_and_late(samples).items():
        print(f"  {what:32}{early:9.1f}{late:9.1f}{late / early:7.2f}", flush=True)


def show_trip(title: str, seconds: Sample) -> None:
    times = ", ".join(f"{what} {value:.1f} s" for what, value in seconds.items())
    print(f"\n{title} through a server and back, bit for bit: {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--saves", type=int, default=2000)
    saves = parser.parse_args().saves
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="wdcp-endurance-") as root, Server(root) as server:
        show_growth("to a folder", long_run(str(Path(root, "folder")), saves))
        show_growth("through a server", long_run(server.url("long"), saves, server))
        show_growth("to a slow store", slow_run(str(Path(root, "slow")), SLOW_SAVES))
        for count in (5_000, 50_000):
            seconds = round_trip(server.url(f"many-{count}"), many_tensors(count), saves=2)
            show_trip(f"{count:,} tensors", seconds)
        show_trip("A 2.1 GiB tensor", round_trip(server.url("huge"), huge_tensor(), saves=1))
        resident = psutil.Process(server.process.pid).memory_info().rss
        print(f"The server then held {resident / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
