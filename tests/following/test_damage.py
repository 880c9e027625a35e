"""Following a run whose store fails, or whose parts are damaged or expire."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import wdcp
from tests.following.helpers import warned_while_waiting
from tests.helpers import assert_same, catalog
from tests.reader.test_damage import commit, flip, part_of
from tests.repository.runs import Trainer, intercept, state_at
from wdcp.reader.following import replay
from wdcp.reader.replica import Replica
from wdcp.repository.store_backed import StoreBackedRepository

WAITS = "waits for a checkpoint that can be read"


def assert_step(item, step):
    assert item[0].step == step
    assert_same(item[1], state_at(step))


@pytest.fixture
def trainer(folder):
    with Trainer(folder, max_replay=2) as started:
        started.store(1)
        yield started


@pytest.fixture
def followed(trainer, folder):
    """A follower that has step 1."""
    following = wdcp.follow(folder)
    assert_step(next(following), 1)
    return following


@pytest.mark.parametrize("harm", [lambda path: flip(path, 20), Path.unlink], ids=["flip", "delete"])
def test_a_damaged_delta_is_passed_over_until_the_next_base(
    folder, trainer, followed, caplog, harm
):
    trainer.store(2)
    harm(part_of(folder, 2))

    with warned_while_waiting(followed, caplog, WAITS) as waiting:
        trainer.store(3, 4)

    assert_step(waiting.result(60), 4)
    assert caplog.text.count(f"of {folder} {WAITS}") == 1
    assert part_of(folder, 2).name in caplog.text


def test_a_part_that_arrives_late_is_tried_again(folder, trainer, followed, caplog, monkeypatch):
    monkeypatch.setattr(replay, "_DAMAGE_RETRY_SECONDS", 0.05)
    trainer.store(2)
    late = part_of(folder, 2).rename(folder.parent / "late")

    with warned_while_waiting(followed, caplog, WAITS) as waiting:
        late.rename(part_of(folder, 2))

    assert_step(waiting.result(60), 2)


def test_damage_to_what_was_followed_already_does_no_harm(folder, trainer, followed):
    part_of(folder, 1).unlink()
    trainer.store(2)

    assert_step(next(followed), 2)


def test_a_damaged_commit_is_not_taken_for_a_rollback(folder, trainer, followed, caplog):
    trainer.store(2)
    assert_step(next(followed), 2)
    flip(newest := commit(folder, catalog(folder).number), 20)
    os.utime(newest, (0, 0))  # The clock may not have ticked since the commit.

    with warned_while_waiting(followed, caplog, "the newest step is unknown") as waiting:
        flip(newest, 20)
        trainer.store(3)

    assert_step(waiting.result(60), 3)


def test_a_run_that_is_half_deleted_is_waited_for(folder, followed, caplog):
    shutil.rmtree(folder / "commits")

    with warned_while_waiting(followed, caplog, "folder is empty or gone") as waiting:
        shutil.rmtree(folder)
        with Trainer(folder) as again:
            again.store(7)

    assert_step(waiting.result(60), 7)


@pytest.mark.parametrize("failing", ["commits", "parts"])
def test_an_outage_of_the_store_may_last_longer_than_the_timeout(
    folder, trainer, caplog, monkeypatch, failing
):
    broken = []

    def fail(name, path, proceed):
        if path.partition("/")[0] in broken:
            raise OSError(errno.EIO, "Input/output error")
        return proceed()

    intercept(monkeypatch, fail)
    followed = wdcp.follow(folder, timeout=0.1)
    assert_step(next(followed), 1)
    trainer.store(2)
    broken.append(failing)

    with warned_while_waiting(followed, caplog, "The follower keeps trying") as waiting:
        broken.clear()

    assert_step(waiting.result(60), 2)


def test_damage_is_an_error_at_the_start_and_at_the_end(on_disk):
    # Saving past the server keeps the steps out of its cache, which would hide the damage.
    folder, followed = Path(on_disk.files), wdcp.follow(on_disk.url)
    with Trainer(folder) as trainer:
        trainer.store(1)
        assert_step(next(followed), 1)
        trainer.store(2)
        flip(part_of(folder, 2), 20)
        with pytest.raises(wdcp.DamagedError, match=part_of(folder, 2).name):
            next(wdcp.follow(on_disk.url, only="weights"))
        trainer.start_loop(signals=())
        trainer.end_loop()

    with pytest.raises(wdcp.DamagedError, match=part_of(folder, 2).name):
        next(followed)


@pytest.mark.parametrize(("may_write", "step"), [(True, 3), (False, 6)])
def test_a_checkpoint_that_expires_is_followed_by_a_newer_under_a_lease(
    folder, monkeypatch, caplog, may_write, step
):
    followed, advance, overtaken = wdcp.follow(folder, only="large"), Replica.advance, []
    # It must not fit in the tail of its part, which is read when the part is opened.
    state = {"large": state_at(0)["weights"].repeat(20).cumsum()}
    start = state["large"].copy()
    with wdcp.Checkpointer(folder, state, window=1, max_replay=0, keep_older=0) as checkpoints:

        def save(number):
            state["large"][:] = start * number
            checkpoints.save(number).result()

        def overtake(*arguments):
            if len(overtaken) < 4:
                overtaken.append(save(3 + len(overtaken)))
            return advance(*arguments)

        save(1)
        next(followed)
        save(2)
        monkeypatch.setattr(Replica, "advance", overtake)
        if not may_write:
            monkeypatch.setattr(StoreBackedRepository, "lease", lambda *_: None)
        record, got = next(followed)

    assert record.step == step
    assert_same(got["large"], start * step)
    assert ("expire before the follower has read them" in caplog.text) != may_write
