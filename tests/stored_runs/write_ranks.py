"""Writes a run of two ranks: `python -m tests.stored_runs.write_ranks NAME`.

It has each way to divide a value among ranks, and tags that `write.py` does not use.
"""

import json
import multiprocessing
import socket
import sys
from collections import defaultdict
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from http import HTTPStatus
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import torch

import wdcp
from tests.stored_runs.write import HERE, Labelled, fingerprint
from wdcp.training.distributed.declarations import Spread

CONSTANTS = {
    "date": date(2024, 2, 29),
    "time": time(1, 2, 3, 4, fold=1),
    "datetime": datetime(2024, 2, 29, 1, 2, tzinfo=timezone(timedelta(hours=-3), "West")),
    "zone": ZoneInfo("UTC"),
    "decimal": Decimal("1.10"),
    "fraction": Fraction(-1, 3),
    "uuid": UUID(int=7),
    "windows": PureWindowsPath("C:/runs/é"),
    "instances": [HTTPStatus.OK, SimpleNamespace(rate=0.5)],
    "builtins": [{1}, frozenset([2]), bytearray(b"x"), range(3), slice(1, None), "\udc80"],
    "others": [PurePosixPath("a/b"), defaultdict(list, a=[1])],
    "torch": [torch.Size([2]), torch.bfloat16, torch.device("cpu")],
    "numpy": [np.float32(1.5), np.dtype(">i2"), np.str_("é"), np.array(["a", "bc"])],
}


def whole_state(step):
    torch.manual_seed(0)
    weights = torch.randn(7, 5) + step / 8
    recurrent = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.LSTM(2, 2)))
    return CONSTANTS | {
        "blocks": weights,
        "range": weights * 2,
        "optimizers": {0: weights * 3, 1: weights * 4},
        "replicated": weights * 5,
        "large": b"%d" % step + bytes(range(256)) * 20,
        "subclass": (weights * 6).as_subclass(Labelled),
        "quantized": torch.quantize_per_tensor(weights, 0.1, 3, torch.qint8),
        "packed": [*recurrent.state_dict().values()],
    }


def own_state(step, rank):
    whole = whole_state(step)
    start, stop = (0, 18) if rank == 0 else (18, 35)
    entry = wdcp.Sharded(whole["optimizers"][rank], (7, 5), (0, 0), ranks=[0, 1])
    return whole | {
        "blocks": wdcp.Sharded(whole["blocks"].split(3, dim=1)[rank], (7, 5), (0, 3 * rank)),
        "range": wdcp.Sharded(whole["range"].flatten()[start:stop], (7, 5), start),
        "optimizers": Spread({rank: entry}),
        **{name: wdcp.Replicated(whole[name]) for name in ("replicated", "subclass", "quantized")},
    }


def train(url, group):
    state = {}
    with wdcp.Checkpointer(url, state, group=group, max_replay=4, window=3) as checkpoints:
        for step in checkpoints.steps(7):
            state.update(own_state(step + 1, group[0]))


if __name__ == "__main__":
    (folder := HERE / sys.argv[1]).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with multiprocessing.get_context("spawn").Pool(2) as ranks:
        ranks.starmap(train, [(folder / "run", (rank, 2, address)) for rank in (0, 1)])
    expected = {step: fingerprint(whole_state(step)) for step in range(1, 8)}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
