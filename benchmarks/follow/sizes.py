"""The bytes that a server sends for a step, beside two usual encodings of the same change.

Each baseline is given its best case: every byte plane of every tensor takes the smallest of several
zstd settings, and neither pays for names, digests or framing.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray

import wdcp
from benchmarks.compare.jobs import Job
from benchmarks.servers import Server

_SETTINGS = [
    # This one finds almost no matches, which often suits sparse noise better.
    zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7),
    *map(zstandard.ZstdCompressionParameters.from_level, (1, 9)),
]


class Step(NamedTuple):
    weights: int
    changed: int
    pushed: float
    pairs: int
    xor: int


def measure(server: Server, run: str, job: Job, steps: int) -> Iterator[Step]:
    """Save and follow a first step, and then yield the sizes of `steps` more."""
    url, model, old = server.url(run), job.state["model"], None
    with (
        wdcp.Checkpointer(url, job.state) as checkpoints,
        closing(wdcp.follow(url, only="model", dtype="bfloat16")) as followed,
        ThreadPoolExecutor(2) as threads,
    ):
        for step in range(1, steps + 2):
            job.step()
            checkpoints.save(step).result()
            before = server.metric("sent_bytes_total", rpc="Follow")
            got = next(followed)[1]["model"]
            pushed = server.metric("sent_bytes_total", rpc="Follow") - before
            # Tied weights are listed once, as they are sent once.
            new = {name: _words(weight.bfloat16()) for name, weight in model.named_parameters()}
            if not pushed or not all(np.array_equal(_words(got[one]), new[one]) for one in new):
                raise RuntimeError(f"Step {step} was not pushed as the trainer's weights.")
            if old:
                weights = sum(words.size for words in new.values())
                sizes = threads.map(_baselines, old.values(), new.values())
                changed, pairs, xor = map(sum, zip(*sizes, strict=True))
                yield Step(weights, changed, pushed, pairs, xor)
            old = new


def _words(tensor: torch.Tensor) -> NDArray[np.uint16]:
    return tensor.detach().view(torch.uint16).numpy().ravel()


def _baselines(old: NDArray[np.uint16], new: NDArray[np.uint16]) -> tuple[int, int, int]:
    """Return how many values changed, and their bytes as index-and-value pairs and as XOR."""
    changed = old != new
    indices = np.flatnonzero(changed)
    gaps = np.diff(indices, prepend=0).astype(np.uint32)
    pairs = min(_compressed(gaps), _compressed(np.packbits(changed))) + _compressed(new[indices])
    return indices.size, pairs, _compressed(old ^ new)


def _compressed(array: NDArray[Any]) -> int:
    planes = array.view(np.uint8).reshape(-1, array.itemsize).T
    return sum(_smallest(plane.tobytes()) for plane in planes if plane.any())


def _smallest(data: bytes) -> int:
    compressors = (zstandard.ZstdCompressor(compression_params=one) for one in _SETTINGS)
    return min(len(data), *(len(one.compress(data)) for one in compressors))
