"""What the check for NaN and infinity adds to encoding: `python -m benchmarks.guard [RECIPE ...]`.

Each delta is encoded on one thread with the check and without it, in alternating order. The
figure is the median, over all pairs, of the extra time. To leave the check out, the optimizers'
kernels are compiled a second time, with a `keep_largest` that does nothing.
"""

import statistics
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import FunctionType
from typing import Any
from unittest import mock

import numba

from benchmarks.codec import encoder_for, time_encoding
from benchmarks.workloads import Training
from wdcp.codec import chunks
from wdcp.codec.encoder import Parent
from wdcp.codec.jit import scalar
from wdcp.codec.predictors import PREDICTORS
from wdcp.codec.workers import Workers
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.snapshots import SnapshotPool


def without_check(kernel: Any) -> Any:
    source = getattr(kernel, "py_func", None)
    if not source or "keep_largest" not in source.__code__.co_names:
        return kernel
    names = source.__globals__ | {"keep_largest": scalar(lambda largest, _: largest)}
    return numba.njit(nogil=True, error_model="numpy")(FunctionType(source.__code__, names))


UNCHECKED = {
    name: replace(each, encode=without_check(each.encode)) for name, each in PREDICTORS.items()
}


def extra_time(recipe: str, steps: int = 5, pairs: int = 20) -> float:
    run, snapshots, ratios = Training(recipe, width=512, layers=2), SnapshotPool(), []
    with Workers(1) as workers:
        for step in range(-10, steps):
            run.step()
            checked, parent, _ = snapshots.take(Flattener(run.state))
            bundles = {key: replace(each, checked=0) for key, each in checked.bundles.items()}
            unchecked, seconds = replace(checked, bundles=bundles), {}
            for pair in range(pairs if step >= 0 else 0):
                for check in (True, False) if pair % 2 else (False, True):
                    chunks._prepare.cache_clear()
                    with nullcontext() if check else mock.patch.dict(PREDICTORS, UNCHECKED):
                        part = encoder_for(1, checked if check else unchecked, parent, workers)
                        seconds[check] = time_encoding(part)
                ratios.append(seconds[True] / seconds[False])
            time_encoding(part := encoder_for(step + 10, checked, parent, workers))
            snapshots.set_parent(Parent(part.chunks, {}, part.name, checked.bundles))
    return statistics.median(ratios) - 1


if __name__ == "__main__":
    for name in sys.argv[1:] or ("fp32", "amp-clip", "bf16", "sgd"):
        print(f"{name:10}{extra_time(name):+.1%}", flush=True)
