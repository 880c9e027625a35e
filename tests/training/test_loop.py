"""`steps`, `report`, `stop`, `save` and their arguments."""

import logging
import shutil
import socket

import pytest
import torch

import wdcp
from tests.helpers import catalog, files, steps


def test_steps_saves_after_each_pass_that_is_due_and_always_the_last(folder):
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        assert checkpoints.durable_step is None
        assert list(checkpoints.steps(7, every=3)) == list(range(7))
        assert checkpoints.durable_step == 7
        assert list(checkpoints.steps(9)) == [7, 8]
    assert steps(folder) == [3, 6, 7, 8, 9]


def test_a_finished_run_has_no_steps_left(folder, caplog):
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        list(checkpoints.steps(2))
    with caplog.at_level(logging.INFO, "wdcp"), wdcp.Checkpointer(folder, {}) as checkpoints:
        assert list(checkpoints.steps(2)) == []
        assert checkpoints.durable_step == 2
    assert "at step 2" in caplog.text


def test_a_pass_left_by_break_or_an_exception_is_not_saved(folder):
    def fail_in(bad):
        with wdcp.Checkpointer(folder, {}) as checkpoints:
            for step in checkpoints.steps():
                if step == bad:
                    raise ZeroDivisionError

    with wdcp.Checkpointer(folder, {}) as checkpoints:
        for step in checkpoints.steps():
            if step == 2:
                break
    assert steps(folder) == [1, 2]
    with pytest.raises(ZeroDivisionError):
        fail_in(3)
    assert steps(folder) == [1, 2, 3]


def test_report_and_stop_save_their_pass(on_disk):
    with wdcp.Checkpointer(on_disk.url, {}) as checkpoints:
        for step in checkpoints.steps(every=100):
            if step == 1:
                checkpoints.report(loss=torch.tensor(0.5, requires_grad=True))
                checkpoints.report(accuracy=1)
            if step == 4:
                checkpoints.stop()

    held = {one.step: one.metrics for one in catalog(on_disk.url).timeline}
    assert held == {2: {"loss": 0.5, "accuracy": 1.0}, 5: {}}


def test_save_returns_a_future_of_its_step(folder):
    with wdcp.Checkpointer(folder, {"x": torch.ones(3)}) as checkpoints:
        assert checkpoints.save(torch.tensor(5)).result() == 5
        assert checkpoints.durable_step == 5


def test_a_relative_folder_stays_put_when_the_script_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with wdcp.Checkpointer("my runs/é", {}) as checkpoints:
        monkeypatch.chdir("/")
        checkpoints.save(1)
    assert steps(tmp_path / "my runs/é") == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window=0"),
        ({"max_replay": -1}, "max_replay=-1"),
        ({"keep_every": 2.5}, "keep_every=2.5"),
        ({"keep_best": ("loss", "lowest", 1)}, "val_loss"),
        ({"timeout": 0}, "timeout must be"),
        ({"on_error": "ignore"}, "'raise' or 'warn'"),
    ],
)
def test_a_bad_option_is_named(folder, options, message):
    with pytest.raises(wdcp.UsageError, match=message):
        wdcp.Checkpointer(folder, {}, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda one: one.save(-1), "from 0 up"),
        (lambda one: one.save(1.5), "whole number"),
        (lambda one: one.save(2), "the run is at step 3"),
        (lambda one: one.save(4, {"loss": "low"}), "'loss' must be one number"),
        (lambda one: one.steps(9, every=0), "every, unless .auto., must be"),
        (lambda one: one.report(loss=1), "inside a steps"),
        (lambda one: one.stop(), "inside a steps"),
        (lambda one: (one.close(), one.save(4)), "closed"),
    ],
)
def test_a_bad_call_changes_nothing(folder, call, message):
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        checkpoints.save(3).result()
        before = files(folder)
        with pytest.raises(wdcp.UsageError, match=message):
            call(checkpoints)
    assert files(folder) == before


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("localhost:7411/run", "write wdcp://localhost:7411/run"),
        ("wdcp://localhost:7411", "a host and a run's name"),
        ("wdcp://localhost:7411/../run", "cannot name a run"),
        ("s3:/bucket/run", "Did you mean s3://bucket/run"),
        ("nonsense://run", "Cannot open"),
        ("", "a folder or a URL"),
    ],
)
def test_a_mistyped_location_says_what_to_type(url, message):
    with pytest.raises(wdcp.UsageError, match=message):
        wdcp.Checkpointer(url, {})


def test_an_unreachable_server_is_an_error_and_not_a_new_run():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with (
            wdcp.Checkpointer(f"wdcp://{address}/run", {}, timeout=0.3) as checkpoints,
            pytest.raises(wdcp.UnavailableError, match=f"{address}.*wdcp-server"),
        ):
            checkpoints.steps(5)


def test_a_missing_step_is_an_error_that_says_what_there_is(on_disk):
    with wdcp.Checkpointer(on_disk.url, {}, window=2, keep_older=0) as checkpoints:
        list(checkpoints.steps(5))

    with pytest.raises(wdcp.MissingStepError, match=r"Step 1 has expired.*steps 4-5"):
        wdcp.load(on_disk.url, 1)
    with pytest.raises(wdcp.MissingStepError, match="Step 6 has not been saved"):
        wdcp.load(on_disk.url, 6)


def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")

    with wdcp.Checkpointer(tmp_path, {}) as checkpoints:
        for call in (checkpoints.resume, lambda: checkpoints.save(1), lambda: wdcp.load(tmp_path)):
            with pytest.raises(wdcp.NotARunError, match=r"thesis\.tex"):
                call()
    with pytest.raises(wdcp.NotARunError, match="is a file"):
        wdcp.load(tmp_path / "thesis.tex")
    with pytest.raises(wdcp.NotARunError, match="nothing has been saved"):
        wdcp.load(tmp_path / "typo")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_exiting_with_success_does_not_hide_a_failed_save(folder):
    def script():
        with wdcp.Checkpointer(folder, {}) as checkpoints:
            checkpoints.save(1).result()
            wdcp.rollback(folder, 1)
            checkpoints.save(2)
            raise SystemExit(0)

    with pytest.raises(wdcp.ConflictError, match="Step 2 was not saved"):
        script()


def test_resuming_inside_a_pass_cannot_misnumber_the_next_save(folder):
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        loop = checkpoints.steps(9, every=2)
        assert [next(loop) for _ in range(4)] == [0, 1, 2, 3]
        assert checkpoints.resume() == 2
        with pytest.raises(wdcp.UsageError, match=r"call steps\(\) again"):
            next(loop)
    assert steps(folder) == [2]


def test_a_run_that_is_deleted_and_made_anew_is_marked_again(on_disk):
    for _ in range(2):
        with wdcp.Checkpointer(on_disk.url, {}) as checkpoints:
            checkpoints.save(1)
        assert "wdcp-run" in files(on_disk.files)
        shutil.rmtree(on_disk.files)
