"""What a follower of a store reads and holds."""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import wdcp
from benchmarks.workloads import Training
from tests import forks
from tests.following.helpers import Trainer, in_background, until
from tests.helpers import catalog, tiny
from tests.repository.runs import intercept
from wdcp.codec.workers import Workers
from wdcp.reader.following.replay import Replay
from wdcp.reader.following.source import Request
from wdcp.repository.client import Run

# The size of one name in a listing of commits, as the kernel returns it.
ENTRY_BYTES = 40


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def follow_and_count(url, progress, result):
    """Follow a run, and count all that this process reads meanwhile."""
    # Modules and compiled kernels are read on first use, and are no part of the run.
    list(wdcp.follow(f"{url}-warm", only="model", dtype="bfloat16"))
    listed = []
    sys.addaudithook(lambda event, _: event in ("os.listdir", "os.scandir") and listed.append(1))
    before = bytes_read()
    for record, _ in wdcp.follow(url, only="model", dtype="bfloat16"):
        (progress / str(record.step)).touch()
    # A listing has at most four commits, and the two entries that every folder has.
    result.write_text(json.dumps(bytes_read() - before + len(listed) * 6 * ENTRY_BYTES))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("recipe", ["fp32", "frozen"])
def test_a_follower_reads_little_more_than_the_trainer_wrote(folder, tmp_path, recipe):
    with Trainer(f"{folder}-warm", tiny(recipe)) as trainer:
        trainer.advance(4)
        trainer.finish()
    work = partial(follow_and_count, folder, tmp_path, tmp_path / "read")
    follower, written = forks.process(work, {}), {}
    follower.start()
    try:
        run = Training(recipe, width=128, layers=1, batch=2)
        with Trainer(folder, run, max_replay=4, window=2) as trainer:
            for step in range(1, 17):
                trainer.advance()
                written |= {path: path.stat().st_size for path in folder.glob("[cp]*/*")}
                until((tmp_path / str(step)).exists)
            time.sleep(0.5)  # The follower polls meanwhile.
            trainer.finish()
        follower.join(60)
    finally:
        follower.kill()

    ratio = json.loads((tmp_path / "read").read_text()) / sum(written.values())
    assert 0.9 < ratio <= 1.1


@pytest.fixture
def calls(monkeypatch):
    """The calls that are made to stores which are opened from now on, as (method, path)."""
    made = []

    def start():
        intercept(monkeypatch, lambda name, path, go: made.append((name, path)) or go())
        return made

    return start


def test_each_step_reads_only_its_own_part_even_at_a_base_with_frozen_weights(anywhere, calls):
    with Trainer(anywhere.files, tiny("frozen"), max_replay=2) as trainer:
        trainer.advance()
        made, followed = calls(), wdcp.follow(anywhere.files, only="model")
        next(followed)
        for _ in range(4):
            trainer.advance()
            made.clear()
            trainer.check(next(followed))
            used = {path for name, path in made if not path.startswith("commits")}
            assert used == {f"parts/{catalog(anywhere.files).newest.parts[0]}"}

    assert any(entry.sources for entry in catalog(anywhere.files).parts.values())


def test_polling_a_folder_reads_no_file(folder, calls, monkeypatch):
    with Trainer(folder) as trainer:
        trainer.advance()
        made, followed = calls(), wdcp.follow(folder, only="model")
        next(followed)
        made.clear()
        polls, scandir = [], os.scandir
        monkeypatch.setattr(os, "scandir", lambda path: polls.append(path) or scandir(path))
        waiting = in_background(followed)
        until(lambda: len(polls) >= 5)
        assert not made
        trainer.advance()

    trainer.check(waiting.result(60))


def test_only_the_bundles_of_the_wanted_tensors_are_held(folder):
    with Trainer(folder) as trainer:
        trainer.advance(2)
    held, request = [], Request(("model.head.weight",), "bfloat16")

    with Run.open(folder) as run, Workers() as workers:
        update = Replay(run, request, workers, reserve=held.append).poll("")

    assert list(update.arrays) == ["model.head.weight"]
    # The weight and its two moments in float32, and the weight in bfloat16.
    assert held == [trainer.run.model.head.weight.numel() * (3 * 4 + 2)]
