"""Scripts that come and go on one run, in a folder, a bucket and behind a server."""

import pytest

import wdcp
from tests.helpers import catalog, files, steps
from tests.repository.runs import Trainer, assert_restores, listed, resumed, train
from wdcp.repository.client import Run


@pytest.mark.parametrize("step", [10, 1000])
def test_a_new_script_that_does_not_resume_is_refused_up_front(anywhere, step):
    train(anywhere.url, [80, 90])
    before = files(anywhere.files)
    with Trainer(anywhere.url) as trainer, pytest.raises(wdcp.ConflictError, match="resume"):
        trainer.save(step)
    assert files(anywhere.files) == before


def test_milestones_stay_when_a_later_script_does_not_mention_them(anywhere):
    train(anywhere.url, range(1, 5), window=1, keep_older=0, keep_every=3)
    train(anywhere.url, range(5, 8))
    train(anywhere.url, [9, 10], keep_every=0)

    assert steps(anywhere.url) == [3, 6, 10]
    assert_restores(anywhere.url, 3, 6, 10)


def test_an_evaluation_script_does_not_disturb_a_live_trainer(anywhere):
    with Trainer(anywhere.url) as trainer, Trainer(anywhere.url, window=1) as evaluator:
        trainer.store(1, 2)
        assert evaluator.resume() == 2
        trainer.store(3)
        with pytest.raises(wdcp.ConflictError, match="Another writer"):
            evaluator.store(3, version=1)
        trainer.store(4)
    assert_restores(anywhere.url, 1, 2, 3, 4)


def test_the_first_checkpoint_stays_while_it_is_the_best(anywhere):
    options = {"window": 2, "max_replay": 2, "keep_older": 0, "keep_best": ("loss", "min", 1)}
    with Trainer(anywhere.url, **options) as trainer:
        for step in range(1, 10):
            trainer.store(step, loss=step)

    assert steps(anywhere.url) == [1, 8, 9]
    assert_restores(anywhere.url, 1, 8, 9)
    assert listed(anywhere.files, "parts") == set(catalog(anywhere.url).parts)


def test_a_rollback_holds_whether_or_not_a_save_follows(anywhere, caplog):
    train(anywhere.url, [49, 50, 100])
    wdcp.rollback(anywhere.url, 50)
    assert resumed(anywhere.url) == (50, 0)
    train(anywhere.url, [51], version=1)
    assert resumed(anywhere.url) == (51, 1)

    assert_restores(anywhere.url, 100)
    assert "abandoned" in caplog.text
    with pytest.raises(wdcp.MissingStepError, match="abandoned"):
        wdcp.rollback(anywhere.url, 100)
    with pytest.raises(wdcp.MissingStepError, match="never saved"):
        wdcp.rollback(anywhere.url, 7)


def test_a_rollback_stops_a_live_trainer_until_it_resumes(anywhere):
    with Trainer(anywhere.url) as trainer:
        trainer.store(1, 2)
        wdcp.rollback(anywhere.url, 1)
        with pytest.raises(wdcp.ConflictError, match="rolled it back"):
            trainer.store(3)
        assert trainer.resume() == 1
        trainer.store(2, version=1)
    assert resumed(anywhere.url) == (2, 1)


@pytest.mark.parametrize("version", [0, 1])
def test_saving_the_last_step_twice_keeps_the_later_content(anywhere, version):
    with Trainer(anywhere.url) as trainer:
        trainer.store(1, 2)
        trainer.store(2, version=version)

    assert [one.step for one in catalog(anywhere.url).checkpoints] == [1, 2]
    assert_restores(anywhere.url, 2, version=version)


def test_a_pin_made_during_training_keeps_a_delta_until_it_is_unpinned(anywhere):
    with (
        Trainer(anywhere.url, window=1, max_replay=2, keep_older=0) as trainer,
        Run.open(anywhere.url) as run,
    ):
        trainer.store(1, 2)
        run.pin(2)
        trainer.store(3, 4, 5)
        assert_restores(anywhere.url, 2)
        run.pin(2, pinned=False)
        with pytest.raises(wdcp.MissingStepError, match="expired"):
            wdcp.load(anywhere.url, 2)
        trainer.store(6)
    assert listed(anywhere.files, "parts") == set(catalog(anywhere.url).parts)
