"""Staged steps outlive their process, the store has the last word, and a bad folder is let go."""

import errno
import shutil

import pytest

import wdcp
from tests.helpers import catalog, replays, steps, verified, warnings_in
from tests.repository.runs import Trainer, assert_restores, resumed, train
from tests.staging.links import live_and_die, stage
from wdcp.repository.stores.local import LocalStore


def staged_parts(fast):
    return sorted(fast.glob("*/parts/*.part"), key=lambda path: path.stat().st_mtime_ns)


def spoil(path):
    data = bytearray(path.read_bytes())
    data[5] ^= 1
    path.write_bytes(data)


def test_staged_steps_survive_kills_and_reach_the_store_later(folder, fast):
    live_and_die(folder, [1, 2], [3, 4], staging=fast, keep_every=3)
    live_and_die(folder, [], [5, 6, 7], staging=fast)
    assert steps(folder) == [1, 2]

    with Trainer(folder, staging=fast) as trainer:
        assert trainer.resume() == 7
        assert (trainer.durable_step, trainer.staged_step) == (2, 7)
        stage(trainer, 8)
    assert {3, 6, 8} <= {*steps(folder)}
    assert_restores(folder, *steps(folder))
    assert not list(fast.iterdir())


def test_a_resume_that_saves_nothing_still_makes_its_step_durable(folder, fast):
    live_and_die(folder, [1], [2, 3], staging=fast)

    assert resumed(folder, staging=fast) == (3, 0)
    assert resumed(folder) == (3, 0)
    assert not list(fast.iterdir())


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [
        (lambda run: wdcp.rollback(run, 1), (1, 0)),
        (lambda run: wdcp.rollback(run, 2), (2, 0)),
        (lambda run: train(run, [3], version=1), (3, 1)),
        (lambda run: (shutil.rmtree(run), train(run, [1, 2], version=1)), (2, 1)),
        (shutil.rmtree, (0, 0)),
    ],
    ids=["rollback", "rollback-to-newest", "another-machine", "recreated", "deleted"],
)
def test_the_store_has_the_last_word(folder, fast, meanwhile, expected):
    live_and_die(folder, [1, 2], [3, 4, 5], staging=fast)
    meanwhile(folder)

    assert resumed(folder, staging=fast) == expected
    train(folder, [9], version=2, staging=fast)
    assert resumed(folder) == (9, 2)
    assert not verified(folder).damaged


def test_a_rollback_between_a_resume_and_its_first_save_is_a_conflict(folder, fast):
    live_and_die(folder, [1, 2], [3], staging=fast)
    trainer = Trainer(folder, staging=fast)
    assert trainer.resume() == 3
    wdcp.rollback(folder, 1)

    with pytest.raises(wdcp.ConflictError):
        trainer.store(4)
    assert trainer.resume() == 1
    trainer.close()
    assert resumed(folder, staging=fast) == (1, 0)


@pytest.mark.parametrize("rivals_folder", [None, "fast", "other"])
def test_a_second_writer_stops_the_first(folder, fast, rivals_folder):
    first = Trainer(folder, staging=fast)
    first.store(1)
    train(folder, [2], version=1, staging=rivals_folder and fast.with_name(rivals_folder))

    with pytest.raises(wdcp.ConflictError), first:
        first.store(2, 3)
    assert resumed(folder, staging=fast) == (2, 1)


def test_a_pin_at_the_store_does_not_disturb_staging(folder, fast, link):
    with Trainer(folder, staging=fast, window=1, keep_older=0) as trainer:
        trainer.store(1)
        with wdcp.repository.client.Run.open(folder) as run:
            run.pin(1)
        trainer.store(2, 3)

    assert steps(folder) == [1, 3]


@pytest.mark.parametrize("saves_again", [True, False])
@pytest.mark.parametrize("harm", ["gone", "part", "commit"])
def test_a_folder_that_is_lost_or_damaged_costs_no_newest_step(
    folder, fast, link, caplog, harm, saves_again
):
    with Trainer(folder, staging=fast) as trainer:
        trainer.store(1)
        link.down = True
        stage(trainer, 2, 3, 4)
        if harm == "gone":
            shutil.rmtree(fast)
        else:
            spoil(staged_parts(fast)[-1] if harm == "part" else max(fast.glob("*/commits/*")))
        link.down = False
        stage(trainer, *[5, 6] * saves_again)

    assert resumed(folder) == (6 if saves_again else 4, 0)
    assert not verified(folder).damaged
    has_warned = any("Cannot stage in" in text for text in warnings_in(caplog.records))
    assert has_warned or (harm == "commit" and saves_again)  # A later commit may replace it.


@pytest.mark.parametrize("filled_by", [".part", ".commit"])
def test_a_full_folder_is_given_up_after_its_steps_are_stored(
    folder, fast, monkeypatch, caplog, filled_by
):
    write, refused = LocalStore._write, []

    def without_room(store, target, *rest, **options):
        if target.startswith(str(fast)) and target.endswith(filled_by):
            refused.append(target)
            raise OSError(errno.ENOSPC, "No space left on device")
        write(store, target, *rest, **options)

    with Trainer(folder, staging=fast, keep_every=3) as trainer:
        trainer.store(1)
        stage(trainer, 2, 3, 4)
        monkeypatch.setattr(LocalStore, "_write", without_room)
        stage(trainer, 5, 6)

        assert trainer.durable_step == 6
        assert not list(fast.iterdir())
    assert refused
    assert {3, 4, 5, 6} <= {*steps(folder)}
    assert replays(folder)[5] > 0
    assert_restores(folder, *steps(folder))
    assert sum("No space left on device. Saves now" in one for one in caplog.messages) == 1


def test_a_folder_that_cannot_be_made_only_costs_a_warning(folder, fast, caplog):
    fast.write_text("a file")
    train(folder, [1, 2], staging=fast)

    assert steps(folder) == [1, 2]
    assert ["Cannot stage in" in text for text in warnings_in(caplog.records)] == [True]


def test_a_resume_passes_over_a_damaged_staged_step(folder, fast):
    live_and_die(folder, [1], [2, 3, 4, 5], staging=fast, keep_every=2)
    spoil(staged_parts(fast)[-1])

    with Trainer(folder, staging=fast) as trainer:
        assert trainer.resume() == 4
        trainer.store(5, 6, version=1)
    assert_restores(folder, 2, 4)
    assert_restores(folder, 5, 6, version=1)


def test_a_damaged_copy_of_a_stored_part_is_read_from_the_store(folder, fast):
    live_and_die(folder, [1, 2], [3], staging=fast)
    spoil(staged_parts(fast)[0])

    with Trainer(folder, staging=fast) as trainer:
        assert trainer.resume() == 3
    assert_restores(folder, 3)


def test_a_writer_can_resume_after_a_conflict(folder, fast):
    with Trainer(folder, staging=fast) as trainer:
        trainer.store(1, 2)
        wdcp.rollback(folder, 1)
        with pytest.raises(wdcp.ConflictError):
            trainer.store(3)
        assert trainer.durable_step == 2
        assert trainer.resume() == 1
        trainer.store(2, version=1)
    assert resumed(folder) == (2, 1)


def test_a_wait_says_when_the_resumed_step_was_lost_with_its_folder(folder, fast):
    live_and_die(folder, [1], [2], staging=fast)
    with Trainer(folder, staging=fast) as trainer:
        assert trainer.resume() == 2
        shutil.rmtree(fast)
        with pytest.raises(wdcp.StorageError, match="not durable"):
            trainer.wait()
        assert trainer.resume() == 1


def test_a_folder_that_is_lost_between_a_resume_and_its_first_save_is_no_conflict(folder, fast):
    live_and_die(folder, [1], [2, 3], staging=fast)
    with Trainer(folder, staging=fast) as trainer:
        assert trainer.resume() == 3
        shutil.rmtree(fast)
        stage(trainer, 4)
    assert resumed(folder) == (4, 0)


def test_a_later_life_forwards_with_the_settings_of_the_one_that_staged(folder, fast):
    train(folder, [1], window=2)
    live_and_die(folder, [], [2, 3, 4, 5], staging=fast, window=9, keep_every=2)

    assert resumed(folder, staging=fast) == (5, 0)
    settings = catalog(folder).settings
    assert (settings.window, settings.keep_every) == (9, 2)


def test_a_stale_folder_is_removed_by_a_life_that_saves_nothing(folder, fast):
    live_and_die(folder, [1], [2], staging=fast)
    train(folder, [2], version=1)

    assert resumed(folder, staging=fast) == (2, 1)
    assert not list(fast.iterdir())


def test_an_earlier_writer_that_is_still_forwarding_leaves_the_folder_to_the_later(
    folder, fast, caplog
):
    first = Trainer(folder, staging=fast)
    first.store(1)
    stage(first, 2)
    with Trainer(folder, staging=fast) as second:
        assert second.resume() == 2
        stage(second, 3)
        first.close()
        stage(second, 4)

    assert resumed(folder) == (4, 0)
    assert not any("Cannot stage" in text for text in warnings_in(caplog.records))
