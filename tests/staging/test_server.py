"""A server with --staging answers trainers at once, and everyone else only from its store."""

import shutil
import signal
import subprocess
import sys
from urllib.request import urlopen

import pytest

import wdcp
from benchmarks.servers import Server
from tests.helpers import replays, steps, verified
from tests.repository.runs import BareWriter, Trainer, assert_restores, resumed
from tests.staging.links import stage, until
from wdcp.repository.url import open_repository

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path, fast):
    flags = "--staging", str(fast), "--metrics", "127.0.0.1:0"
    with Server(tmp_path / "store", *flags) as running:
        yield running


def stored_steps(server):
    return steps(f"{server.store}/run")


def test_saves_are_staged_and_compacted_and_end_in_the_store(server, fast):
    url = server.url("run")
    with Trainer(url, max_replay=3) as trainer:
        trainer.store(1)
        stage(trainer, *range(2, 8))
        # The next commit to the store is seconds away, unless the machine has stalled.
        assert trainer.durable_step <= steps(url)[-1] <= trainer.staged_step == 7

        def metrics():
            with urlopen(f"http://{server.metrics_address}/metrics") as reply:
                return reply.read().decode()

        until(lambda: 'wdcp_run_staged_step{run="run"} 7.0' in metrics())
        until(lambda: 'wdcp_run_step{run="run"} 7.0' in metrics())
        stage(trainer, 8)

    assert trainer.durable_step == 8
    assert stored_steps(server) == [*range(1, 9)]
    assert replays(url)[5] == 0
    assert_restores(url, *range(1, 9))
    assert not verified(url).damaged
    until(lambda: not list(fast.iterdir()))


def test_a_reply_to_a_client_that_does_not_ask_for_staging_means_durable(server, fast):
    repository = open_repository(server.url("run"))
    writer = BareWriter(repository)
    for step in (1, 2, 3):
        writer.save(step)
        assert stored_steps(server)[-1] == step
    repository.close()
    assert not list(fast.iterdir())


@pytest.mark.parametrize("harm", [None, "lost", "damaged"])
def test_a_trainer_outlasts_a_kill_of_the_server(server, fast, harm):
    with Trainer(server.url("run")) as trainer:
        trainer.store(1)
        stage(trainer, 2, 3)
        server.kill()
        if harm == "lost":
            shutil.rmtree(fast)
        elif harm == "damaged":
            max(fast.glob("*/commits/*.commit")).write_bytes(b"damage")
        server.start()
        trainer.wait()
        assert stored_steps(server)[-1] == 3
        stage(trainer, 4, 5)

    assert resumed(server.url("run")) == (5, 0)
    assert not verified(server.url("run")).damaged


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_staged_steps_reach_the_store_though_their_trainer_never_returns(server, how):
    trainer = Trainer(server.url("run"))
    trainer.store(1)
    stage(trainer, 2, 3)
    server.process.send_signal(how)
    server.process.wait()
    server.kill()
    assert how == signal.SIGKILL or stored_steps(server) == [1, 2, 3]

    server.start()
    until(lambda: stored_steps(server)[-1] == 3)
    trainer.close()


def test_a_new_trainer_goes_on_from_staged_steps_and_fences_out_the_old(server):
    old = Trainer(server.url("run"))
    old.store(1)
    stage(old, 2, 3)

    with Trainer(server.url("run")) as new:
        assert new.resume() == 3
        stage(new, 4, version=1)
        with pytest.raises(wdcp.ConflictError), old:
            stage(old, 4)
        stage(new, 5, version=1)
    assert_restores(server.url("run"), 4, 5, version=1)


def test_a_staging_folder_within_the_store_is_refused(tmp_path):
    command = [sys.executable, "-m", "wdcp_server", "--store", tmp_path, "--listen", "127.0.0.1:0"]
    ended = subprocess.run([*command, "--staging", tmp_path / "fast"], capture_output=True)

    assert ended.returncode == 2
    assert b"--staging must be outside --store" in ended.stderr
