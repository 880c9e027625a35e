"""Listing, pinning, copying and loading a run's checkpoints from Python."""

import dataclasses
import json
import math
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import wdcp
from tests.cli.helpers import printed
from tests.helpers import assert_same, steps
from tests.repository.runs import Trainer, assert_restores, state_at, train

LOSSES = {1: 3.0, 2: 1.0, 3: math.nan, 4: 2.0}


def train_with_losses(url):
    with Trainer(url, keep_best=("loss", "min", 1)) as trainer:
        for step, loss in LOSSES.items():
            trainer.store(step, loss=loss)


def test_the_records_are_what_list_shows(on_disk):
    started = datetime.now(UTC)
    train_with_losses(on_disk.url)
    wdcp.pin(on_disk.url, 1)
    wdcp.rollback(on_disk.url, 3)

    records = wdcp.checkpoints(on_disk.url, abandoned=True)
    assert [(one.step, one.kind, one.replay, one.pinned, one.abandoned) for one in records] == [
        (1, "base", 0, True, False),
        (2, "delta", 1, False, False),
        (3, "delta", 2, False, False),
        (4, "delta", 3, False, True),
    ]
    assert [one.step for one in wdcp.checkpoints(on_disk.url)] == [1, 2, 3]
    assert started <= records[0].time <= datetime.now(UTC)
    assert math.isnan(records[2].metrics["loss"])
    time = records[1].time.isoformat(timespec="seconds")
    listed = json.loads(printed("list", on_disk.url, "--json"))
    assert listed[1] == dataclasses.asdict(records[1]) | {"time": time}
    assert records[0] in set(wdcp.checkpoints(on_disk.url))
    with pytest.raises(dataclasses.FrozenInstanceError):
        records[0].step = 5


def test_a_pinned_step_outlives_the_window_until_it_is_unpinned(on_disk):
    with Trainer(on_disk.url, window=2, keep_older=0) as trainer:
        trainer.store(1, 2)
        record = wdcp.pin(on_disk.url, "latest")
        trainer.store(3, 4, 5)

    assert (record.step, record.pinned) == (2, True)
    assert_restores(on_disk.url, 2)
    assert wdcp.unpin(on_disk.url, 2) is False
    assert wdcp.unpin(on_disk.url, 5) is True
    assert steps(on_disk.url) == [4, 5]
    with pytest.raises(wdcp.MissingStepError, match="Step 2 has expired"):
        wdcp.pin(on_disk.url, 2)


def test_the_best_step_can_be_loaded_pinned_copied_and_rolled_back_to(on_disk, tmp_path):
    train_with_losses(on_disk.url)

    assert_same(wdcp.load(on_disk.url, "best"), state_at(2))
    assert wdcp.pin(on_disk.url, "best").step == 2
    copied = wdcp.copy(on_disk.url, tmp_path / "best", "best")
    assert [copied] == wdcp.checkpoints(tmp_path / "best")
    assert (copied.step, copied.kind, copied.metrics) == (2, "base", {"loss": 1.0})
    assert_restores(tmp_path / "best", 2)
    assert wdcp.copy(on_disk.url, tmp_path / "newest").step == 4
    wdcp.rollback(on_disk.url, "best")
    assert steps(on_disk.url) == [1, 2]


@pytest.mark.parametrize("name", ["load", "pin", "unpin", "rollback"])
def test_a_step_that_cannot_be_meant_is_refused(name, folder):
    train(folder, [1])
    for step in ("1", "bets", -1, 1.0, True):
        with pytest.raises(wdcp.UsageError, match="must be a whole number"):
            getattr(wdcp, name)(folder, step)
    with pytest.raises(wdcp.MissingStepError, match="without keep_best"):
        getattr(wdcp, name)(folder, "best")


def test_a_location_with_no_run_is_an_error_and_not_an_empty_list(folder):
    with pytest.raises(wdcp.NotARunError):
        wdcp.checkpoints(folder)
    assert not folder.exists()


def test_listing_and_pinning_need_neither_numba_nor_torch(folder):
    train(folder, [1, 2])
    script = (
        "import sys; sys.modules.update(torch=None, numba=None); import wdcp\n"
        "wdcp.pin(sys.argv[1], 1); print([one.pinned for one in wdcp.checkpoints(sys.argv[1])])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True, timeout=120)

    assert output == "[True, False]\n"
