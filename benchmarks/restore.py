"""Measures a restore's round trips, its use of connections, and its speed from disk, as ratios.

Run `python -m benchmarks.restore` on a quiet machine.
"""

import argparse
import multiprocessing
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import wdcp
from benchmarks.servers import Server, loopback_bucket
from benchmarks.slow_link import SlowLink

_DEPTH = 16
_ROUND_TRIP = 0.03
_CONNECTION_RATE = 10e6
_SMALL_BYTES = 208_000
_LARGEST_TENSOR = 4 << 20


def adam_state(nbytes: int) -> dict[str, Any]:
    """Return weights and their AdamW, which come to about `nbytes` once they have been stepped."""
    elements = nbytes // 12
    count = max(elements // _LARGEST_TENSOR, 4)
    model = torch.nn.ParameterList(0.02 * torch.randn(elements // count) for _ in range(count))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}


def save_chain(url: str, nbytes: int) -> dict[str, Any]:
    """Save a base and `_DEPTH` deltas, with gradients as autocast gives them. Return the state."""
    state = adam_state(nbytes)
    size = state["model"][0].numel()
    noise = (1e-3 * torch.randn(2 * size)).bfloat16().float()
    with wdcp.Checkpointer(url, state, window=_DEPTH + 1, max_replay=_DEPTH) as checkpoints:
        for _ in checkpoints.steps(_DEPTH + 1):
            for weight in state["model"]:
                start = int(torch.randint(size, ()))
                weight.grad = noise[start : start + size]
            state["optimizer"].step()
    return state


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    _kept = function()  # Freeing the result is no part of restoring it.
    return time.perf_counter() - start


def round_trips(label: str, url: str, options: dict[str, Any] | None, repeats: int) -> None:
    def resume() -> float:
        state = adam_state(_SMALL_BYTES)
        with wdcp.Checkpointer(url, state, storage_options=options) as checkpoints:
            return seconds(checkpoints.resume)

    load = partial(seconds, partial(wdcp.load, url, storage_options=options))
    load()  # The first call loads the kernels and the store's library.
    for name, measure in (("load", load), ("resume", resume)):
        trips = median(measure() for _ in range(repeats)) / _ROUND_TRIP
        print(f"{label}, {name} through {_DEPTH} deltas: {trips:.1f} round trips", flush=True)


def from_server(folder: str, repeats: int) -> None:
    with Server(folder) as server, SlowLink(server.address, round_trip=_ROUND_TRIP) as link:
        save_chain(server.url("small"), _SMALL_BYTES)
        round_trips("Server", f"wdcp://{link.address}/small", None, repeats)


def from_bucket(bucket: str, nbytes: int, repeats: int) -> None:
    root, endpoint = f"{bucket}/restore-{secrets.token_hex(4)}", os.environ["AWS_ENDPOINT_URL"]
    save_chain(f"{root}/small", _SMALL_BYTES)
    with SlowLink(endpoint, round_trip=_ROUND_TRIP) as link:
        round_trips("S3", f"{root}/small", {"endpoint_url": f"http://{link.address}"}, repeats)

    noise = np.random.default_rng(0).integers(1 << 32, size=nbytes // 4, dtype=np.uint32)
    with wdcp.Checkpointer(f"{root}/large", {"noise": noise}) as checkpoints:
        checkpoints.save(1)
    with SlowLink(endpoint, _CONNECTION_RATE, _ROUND_TRIP, per_connection=True) as link:
        options = {"endpoint_url": f"http://{link.address}"}
        taken = seconds(partial(wdcp.load, f"{root}/large", storage_options=options))
    worth = nbytes / taken / _CONNECTION_RATE
    print(f"S3, {nbytes / 1e6:.0f} MB: {worth:.1f} connections' worth", flush=True)


def from_disk(folder: Path, nbytes: int, repeats: int) -> None:
    """Time each restore in a process that has imported its libraries and done nothing else."""
    state = save_chain(str(folder / "run"), nbytes)
    torch.save({name: one.state_dict() for name, one in state.items()}, folder / "state.pt")
    del state
    wdcp.load(folder / "run")  # This compiles any kernel that is not in Numba's cache yet.
    calls = {
        "torch.load": partial(torch.load, folder / "state.pt"),
        "a base": partial(wdcp.load, folder / "run", 1),
        f"depth {_DEPTH}": partial(wdcp.load, folder / "run"),
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["wdcp.training.load", "wdcp.training.adapters.torch"])
    found: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            with context.Pool(1) as pool:
                found[name].append(pool.apply(seconds, (call,)))
    baseline = median(found.pop("torch.load"))
    for name, times in found.items():
        ratio = median(times) / baseline
        print(f"Disk, {name}: {ratio:.2f} times torch.load's {baseline:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk-megabytes", type=int, default=1000, help="0 leaves the disk out.")
    parser.add_argument("--bucket-megabytes", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        from_server(folder, given.repeats)
    with loopback_bucket() as bucket:
        from_bucket(bucket, given.bucket_megabytes * 10**6, given.repeats)
    if given.disk_megabytes:
        with tempfile.TemporaryDirectory() as folder:
            from_disk(Path(folder), given.disk_megabytes * 10**6, given.repeats)


if __name__ == "__main__":
    main()
