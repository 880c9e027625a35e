"""What it costs to save every round of XGBoost and LightGBM: `python -m benchmarks.boosters`.

It prints the table in `docs/boosters.md`, and needs no torch. Times are CPU times of all threads.
"""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import xgboost

import wdcp
import wdcp.integrations.lightgbm
import wdcp.integrations.xgboost

_EARLY, _ROUNDS = 100, 400
_ROWS, _VALID_ROWS, _FEATURES = 16_000, 4_000, 20

_random = np.random.default_rng(0)
_X = _random.normal(size=(_ROWS + _VALID_ROWS, _FEATURES))
_Y = np.sin(_X[:, :10]).sum(axis=1) + _random.normal(size=len(_X)) / 2
_SETS = {"train": slice(_ROWS), "valid": slice(_ROWS, None)}

# Takes a number of rounds, more parameters and wdcp's options. Without those, wdcp plays no part.
_Train = Callable[..., None]


def _xgboost(rounds: int, params: dict[str, Any], **options: Any) -> None:
    train: Any = wdcp.integrations.xgboost.train if options else xgboost.train
    sets = [(xgboost.DMatrix(_X[rows], _Y[rows], nthread=1), name) for name, rows in _SETS.items()]
    train({"nthread": 1, **params}, sets[0][0], rounds, evals=sets, verbose_eval=False, **options)


def _lightgbm(rounds: int, params: dict[str, Any], **options: Any) -> None:
    train: Any = wdcp.integrations.lightgbm.train if options else lightgbm.train
    sets = [lightgbm.Dataset(_X[rows], _Y[rows]) for rows in _SETS.values()]
    train({"num_threads": 1, "verbosity": -1, **params}, sets[0], rounds, sets, [*_SETS], **options)


def _cpu_seconds(train: _Train, **options: Any) -> str:
    start = time.process_time()
    train(_ROUNDS, {}, **options)
    return f"{time.process_time() - start:.1f}"


def _model_and_delta(run: Path) -> str:
    """Describe the newest delta of a run."""
    delta = [one for one in wdcp.checkpoints(run) if one.kind == "delta"][-1]
    model, stored = len(wdcp.load(run, delta.step)["model"]), delta.stored_bytes
    return f"{model / 1000:,.0f} kB / {stored / 1000:.1f} kB ({model / stored:.0f}x)"


def _measure(train: _Train, root: Path) -> dict[str, str]:
    # These come first, so that the timed runs load no code.
    train(_EARLY, {}, url=root / "early")
    train(_EARLY, {"max_depth": 1}, url=root / "stumps")
    seconds = (
        _cpu_seconds(train),
        _cpu_seconds(train, url=root / "each"),
        _cpu_seconds(train, url=root / "auto", every="auto"),
    )
    base = [one for one in wdcp.checkpoints(root / "each") if one.kind == "base"][-1]
    timed = f'CPU time for {_ROUNDS} rounds: the library alone / saving each / `every="auto"`'
    return {
        f"Round {_EARLY}: model / delta": _model_and_delta(root / "early"),
        f"Round {_EARLY} with `max_depth=1`: model / delta": _model_and_delta(root / "stumps"),
        f"Round {_ROUNDS}: model / delta": _model_and_delta(root / "each"),
        f"A base, near round {_ROUNDS}": f"{base.stored_bytes / 1000:,.0f} kB",
        timed: f"{' / '.join(seconds)} s",
    }


def main() -> None:
    logging.getLogger("wdcp").setLevel(logging.ERROR)  # It warns that saves outlast such rounds.
    with tempfile.TemporaryDirectory() as root:
        left, right = _measure(_xgboost, Path(root, "x")), _measure(_lightgbm, Path(root, "l"))
    print(f"| | XGBoost {xgboost.__version__} | LightGBM {lightgbm.__version__} |")
    print("| --- | ---: | ---: |")
    for row in left:
        print(f"| {row} | {left[row]} | {right[row]} |")


if __name__ == "__main__":
    main()
