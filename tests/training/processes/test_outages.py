"""Servers and stores that die, freeze or never answer."""

import queue
import socket
import threading
import time
from unittest import mock

import numpy as np
import pytest

import wdcp
from tests.helpers import assert_same, replays, saved_form, steps, tiny, verified
from wdcp.repository.client import Run
from wdcp.repository.retry import Retrier
from wdcp.repository.stores.local import LocalStore

pytestmark = pytest.mark.slow


@pytest.fixture
def state():
    return {"weights": np.random.default_rng(0).random(100_000, np.float32)}


def train(checkpoints, state, step):
    state["weights"][:1000] += 1
    return checkpoints.save(step)


def short_timeout(checkpoints):
    """Shorten the timeout only for the fault, or a busy machine could fail a healthy save."""
    return mock.patch.object(checkpoints._run.retrier, "timeout", 1)


def await_log(caplog, text):
    while text not in caplog.text:
        time.sleep(0.01)


def test_a_server_killed_and_restarted_mid_run_costs_nothing(own_server, caplog):
    unbroken = tiny()
    losses = [unbroken.step() for _ in range(12)]
    run, url = tiny(), own_server.url("run")
    with wdcp.Checkpointer(url, run.state, timeout=60) as checkpoints:
        for step in range(1, 13):
            assert run.step() == losses[step - 1]
            if restarting := step in (4, 9):
                checkpoints.wait()
                own_server.kill()
                caplog.clear()
            checkpoints.save(step)
            if restarting:
                await_log(caplog, "Trying again")
                own_server.start()

    assert replays(url) == {step: step - 1 for step in range(1, 13)}
    assert_same(wdcp.load(url), saved_form(unbroken.state))


def test_a_frozen_server_fails_the_next_call_and_later_saves_succeed(own_server, state):
    url = own_server.url("run")
    with wdcp.Checkpointer(url, state) as checkpoints:
        train(checkpoints, state, 1).result()
        with own_server.frozen(), short_timeout(checkpoints):
            failed = train(checkpoints, state, 2)
            with pytest.raises(wdcp.UnavailableError, match=r"Step 2 was not saved.*not answered"):
                train(checkpoints, state, 3)
            assert isinstance(failed.exception(), wdcp.UnavailableError)
            assert checkpoints.durable_step == 1
        train(checkpoints, state, 4)

    assert steps(url) == [1, 4]
    assert_same(wdcp.load(url), state)


def test_the_failure_of_the_very_last_save_reaches_the_caller(own_server, state):
    def last_save_fails():
        with wdcp.Checkpointer(own_server.url("run"), state) as checkpoints:
            for step in checkpoints.steps(2):
                if step == 1:
                    checkpoints.wait()
                    own_server.kill()
                    short_timeout(checkpoints).start()

    with pytest.raises(wdcp.UnavailableError, match="Step 2 was not saved"):
        last_save_fails()
    assert steps(f"{own_server.store}/run") == [1]


@pytest.mark.parametrize(("stage", "call"), [("upload", "stream"), ("commit", "create")])
def test_a_store_that_hangs_and_then_acts_late_harms_no_later_save(folder, state, stage, call):
    real_stage, real_call = getattr(Run, stage), getattr(LocalStore, call)
    recovered, stuck = threading.Event(), queue.Queue()

    def with_short_timeout(*arguments, **options):
        with short_timeout(checkpoints):
            return real_stage(*arguments, **options)

    def hanging(*arguments, **options):
        stuck.put(threading.current_thread())
        recovered.wait()
        return real_call(*arguments, **options)

    with wdcp.Checkpointer(folder, state) as checkpoints:
        train(checkpoints, state, 1).result()
        with (
            mock.patch.object(Run, stage, with_short_timeout),
            mock.patch.object(LocalStore, call, hanging),
        ):
            train(checkpoints, state, 2)
            with pytest.raises(wdcp.UnavailableError, match="has not answered for 1 s"):
                checkpoints.wait()
            thread = stuck.get()
        train(checkpoints, state, 3).result()
        recovered.set()
        thread.join()
        train(checkpoints, state, 4)

    assert replays(folder) == {1: 0, 3: 0, 4: 1}
    assert_same(wdcp.load(folder), state)
    assert not verified(folder).damaged


@pytest.mark.parametrize("scheme", ["wdcp", pytest.param("s3", marks=pytest.mark.extra)])
def test_a_listener_that_never_answers_is_an_error_and_not_a_new_run(state, scheme):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        url, options = f"wdcp://{address}/run", None
        if scheme == "s3":
            url, options = "s3://bucket/run", {"key": "k", "secret": "s"}
            options["client_kwargs"] = {"endpoint_url": f"http://{address}", "region_name": "r"}
        with (
            wdcp.Checkpointer(url, state, timeout=1, storage_options=options) as checkpoints,
            pytest.raises(wdcp.UnavailableError, match="has not answered for 1 s"),
        ):
            checkpoints.resume()
        listener.settimeout(30)
        listener.accept()[0].close()


def test_slow_encoding_is_not_taken_for_an_outage():
    def compiling():
        time.sleep(2.5)
        yield b"block"

    assert Retrier("run", 0.5).call(lambda one: list(one.watch(compiling()))) == [b"block"]


def test_with_warn_saves_are_skipped_until_the_server_is_back(own_server, state, caplog):
    url = own_server.url("run")
    with wdcp.Checkpointer(url, state, timeout=80, on_error="warn") as checkpoints:
        train(checkpoints, state, 1).result()
        own_server.kill()
        retried = train(checkpoints, state, 2)
        skipped = [train(checkpoints, state, step) for step in (3, 4)]

        assert not retried.done()
        assert all(isinstance(one.exception(0), wdcp.UnavailableError) for one in skipped)
        assert "Trying again" in caplog.text
        own_server.start()
        assert retried.result() == 2
        with pytest.raises(wdcp.UnavailableError, match="Step 4 was not saved"):
            checkpoints.wait()
        train(checkpoints, state, 5)

    assert steps(url) == [1, 2, 5]
    assert_same(wdcp.load(url), state)


def test_with_warn_a_silent_server_does_not_hold_training_for_the_whole_timeout(
    own_server, state, monkeypatch, caplog
):
    with wdcp.Checkpointer(own_server.url("run"), state, on_error="warn") as checkpoints:
        train(checkpoints, state, 1).result()
        with own_server.frozen(), monkeypatch.context() as patch:
            patch.setattr("wdcp.repository.retry._WORRYING_SECONDS", 0.2)
            stalled = train(checkpoints, state, 2)
            assert train(checkpoints, state, 3).exception(0)
            assert not stalled.done()
            assert "is not answering" in caplog.text
        assert stalled.result() == 2
        train(checkpoints, state, 4)

    assert steps(own_server.url("run")) == [1, 2, 4]


def test_with_warn_a_lost_save_is_logged_and_followed_by_a_base(own_server, state, caplog):
    url = own_server.url("run")
    with wdcp.Checkpointer(url, state, on_error="warn") as checkpoints:
        train(checkpoints, state, 1)
        train(checkpoints, state, 2).result()
        with own_server.frozen(), short_timeout(checkpoints):
            assert train(checkpoints, state, 3).exception()
        train(checkpoints, state, 4).result()
        train(checkpoints, state, 5)

    assert "Step 3 was not saved" in caplog.text
    assert replays(url) == {1: 0, 2: 1, 4: 0, 5: 1}
    assert_same(wdcp.load(url), state)


def test_with_warn_close_raises_if_the_newest_save_was_lost(own_server, state):
    checkpoints = wdcp.Checkpointer(own_server.url("run"), state, on_error="warn")
    checkpoints.resume()
    own_server.kill()
    with short_timeout(checkpoints):
        assert list(checkpoints.steps(1)) == [0]

    with pytest.raises(wdcp.UnavailableError, match="Step 1 was not saved"):
        checkpoints.close()


def test_with_warn_a_conflict_still_raises(on_disk, state):
    with wdcp.Checkpointer(on_disk.url, state, on_error="warn") as checkpoints:
        train(checkpoints, state, 1)
        train(checkpoints, state, 2).result()
        wdcp.rollback(on_disk.url, 1)
        train(checkpoints, state, 3)
        with pytest.raises(wdcp.ConflictError, match="Step 3 was not saved"):
            train(checkpoints, state, 4)
    assert steps(on_disk.url) == [1]


@pytest.mark.parametrize("fault", ["silence", "refusal"])
def test_with_warn_an_outage_is_logged_at_its_start_and_its_end(
    on_disk, state, monkeypatch, caplog, fault
):
    over = threading.Event()
    with wdcp.Checkpointer(on_disk.url, state, on_error="warn") as checkpoints:
        train(checkpoints, state, 1).result()
        repository = checkpoints._run.repository
        commit = repository.commit

        def failing(*arguments, **options):
            if fault == "refusal" and not over.is_set():
                raise wdcp.AccessError("Refused.")
            over.wait()
            return commit(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(repository, "commit", failing)
            patch.setattr("wdcp.training.save.saver._SILENCE_SECONDS", 0.2)
            patch.setattr("wdcp.repository.retry._WORRYING_SECONDS", 999)
            saves = [train(checkpoints, state, step) for step in range(2, 9)]
            saves[-1].exception()
            assert len(caplog.records) == 1
        over.set()
        saves[0].exception()
        train(checkpoints, state, 9)

    missed = "6, from step 3" if fault == "silence" else "7, from step 2"
    assert len(caplog.records) == 2
    assert f"Saves missed: {missed} on." in caplog.records[1].message
    assert steps(on_disk.url)[-1] == 9
