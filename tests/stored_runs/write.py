"""Writes a run with every codec mode: `python -m tests.stored_runs.write NAME [TOLERANCE]`.

Add one whenever the format or the predictors grow. Never write over one that has been released.
"""

import hashlib
import json
import sys
import tempfile
from collections import Counter, deque
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import wdcp
from benchmarks.optimizers import OPTIMIZERS
from tests.helpers import raw_bytes, saved_form

HERE = Path(__file__).parent
SIZE = 600
# Between them, these use every operation that a formula has, and every grid.
FORMULAS = {
    "cuda-short": OPTIMIZERS["cuda-fused-double"],
    "amsgrad-bfloat16": OPTIMIZERS["amsgrad"],
    "rmsprop-short": OPTIMIZERS["rmsprop"],
    "amsgrad": OPTIMIZERS["amsgrad"],
    "rmsprop-bfloat16": OPTIMIZERS["rmsprop"],
    "lion": OPTIMIZERS["lion"],
}


class Labelled(torch.Tensor):
    """A stored run has this class's name."""


def fingerprint(value):
    """A hash of types, shapes and bits, computed without wdcp."""
    if isinstance(value, torch.nn.Parameter):
        return fingerprint(value.detach())
    if isinstance(value, torch.ScriptObject):
        described = fingerprint(value.__getstate__())
    elif isinstance(value, torch.Tensor) and value.is_quantized:
        described = fingerprint([value.int_repr(), value.dequantize()])
    elif isinstance(value, torch.Tensor):
        described = [str(value.dtype), list(value.shape), raw_bytes(value.to_dense()).hex()]
    elif isinstance(value, np.ndarray | np.generic):
        described = [value.dtype.str, list(value.shape), value.tobytes().hex()]
    elif isinstance(value, dict):
        described = [[repr(key), fingerprint(child)] for key, child in value.items()]
    elif isinstance(value, list | tuple | deque):
        described = [fingerprint(child) for child in value]
    else:
        described = repr(value)
    return hashlib.sha256(json.dumps([type(value).__name__, described]).encode()).hexdigest()


def write(folder, tolerance=0.0, staging=None):
    torch.manual_seed(0)
    weights = {name: torch.randn(SIZE) for name in ("adam", "adam-short", "sgd", "sgd-short")}
    weights |= {name: torch.randn(SIZE).bfloat16() for name in ("bfloat16", "sgd-bfloat16")}
    others = {"amsgrad": partial(torch.optim.Adam, amsgrad=True), "rmsprop": torch.optim.RMSprop}
    for name, dtype in product(others, (torch.float32, torch.bfloat16)):
        weights[f"{name}-{dtype.itemsize}"] = torch.randn(SIZE).to(dtype)
    optimizers = {
        name: torch.optim.SGD([weight], lr=0.01, momentum=0.9, weight_decay=0.01, nesterov=True)
        if "sgd" in name
        else others.get(name.partition("-")[0], torch.optim.Adam)([weight], weight_decay=0.01)
        for name, weight in weights.items()
    }
    for name, kind in FORMULAS.items():
        weights[name] = torch.randn(SIZE).bfloat16() if "bfloat16" in name else torch.randn(SIZE)
        optimizers[name] = kind([weights[name]])
    followed = weights["adam"] = weights["adam"].resize_(2, SIZE // 2)
    state = {
        "weights": weights,
        "optimizers": optimizers,
        "average": followed.clone(),
        "rounded": followed.bfloat16(),
        "frozen": torch.randn(3 * SIZE).to(torch.float64),
        "tied": followed,
        "drifting": [torch.randint(100, (SIZE,), dtype=one) for one in (torch.int8, torch.int16)],
        "array": np.arange(SIZE, dtype=np.int64) ** 3,
        "sparse": torch.eye(3).to_sparse(),
        "plain": {1: (2.5, None), "é": [b"x", 1 << 70, 1j], "c": Counter("aa"), "d": deque([1], 2)},
        "large": {"bytes": bytes(range(256)) * 63, "text": "é" * 5000, "list": [0.5] * 500},
    }
    expected = {}
    options = {"max_replay": 4, "window": 3, "tolerance": tolerance}
    with wdcp.Checkpointer(folder / "run", state, staging=staging, **options) as checkpoints:
        for step in checkpoints.steps(7):
            for name, weight in weights.items():
                gradient = torch.randn_like(weight) * (torch.rand(weight.shape) > 0.1)
                weight.grad = gradient.bfloat16().float() * 0.7 if "short" in name else gradient
                optimizers[name].step()
            state["average"].lerp_(followed, 0.01)
            state["rounded"].copy_(followed)
            for drifting in (*state["drifting"], state["array"]):
                drifting[step::5] -= 3
            state["large"]["bytes"] = b"%d" % step * 50 + state["large"]["bytes"]
            state["large"]["text"] += str(step)
            state["large"]["list"].append((step, "é"))
            checkpoints.report(loss=1 / (step + 1))
            saved = saved_form(state | {"optimizers": saved_form(optimizers)})
            expected[step + 1] = fingerprint(saved)
    if tolerance:  # The one approximate step that is kept must go on decoding to the same bits.
        expected[5] = fingerprint(wdcp.load(folder / "run", 5))
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    (HERE / sys.argv[1]).mkdir()
    # Use an idle machine. On a busy one, staging may skip steps, and the run's test then fails.
    with tempfile.TemporaryDirectory() as staging:
        write(HERE / sys.argv[1], *map(float, sys.argv[2:]), staging=staging)
