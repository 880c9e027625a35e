"""Run this, kill it whenever you like, and run it again: `python boosters_train.py [ROOT]`."""

import sys

import lightgbm
import numpy as np
import xgboost

from wdcp.integrations.lightgbm import train as train_lightgbm
from wdcp.integrations.xgboost import train as train_xgboost

root = sys.argv[1] if len(sys.argv) > 1 else "runs/boosters-example"

random = np.random.default_rng(0)
x = random.normal(size=(10_000, 16))
y = np.sin(x[:, :8]).sum(axis=1) + random.normal(size=len(x)) / 4
train, valid = slice(8000), slice(8000, None)

train_xgboost(
    {"learning_rate": 0.1},
    xgboost.DMatrix(x[train], y[train]),
    num_boost_round=60,
    evals=[(xgboost.DMatrix(x[valid], y[valid]), "valid")],
    early_stopping_rounds=10,
    url=f"{root}/xgboost",
)
train_lightgbm(
    {"learning_rate": 0.1, "verbosity": 0},
    lightgbm.Dataset(x[train], y[train]),
    num_boost_round=60,
    valid_sets=[lightgbm.Dataset(x[valid], y[valid])],
    callbacks=[lightgbm.early_stopping(10), lightgbm.log_evaluation()],
    url=f"{root}/lightgbm",
)
