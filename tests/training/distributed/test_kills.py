"""Ranks and servers that really die."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import wdcp
from benchmarks.servers import Server
from tests.helpers import assert_same, replays, steps, verified
from tests.training.distributed.jobs import copied, parallel
from tests.training.distributed.launch import assert_passed, fork_ranks, torchrun
from wdcp.repository.client import Run

pytestmark = pytest.mark.slow


def train_dying_once(folder, kind, url):
    unbroken = parallel(kind)
    losses = [unbroken.step() for _ in range(9)]
    died_before = folder.exists()
    run = parallel(kind, seed=died_before)
    with wdcp.Checkpointer(url, run.state, max_replay=2, timeout=12) as checkpoints:
        assert checkpoints.resume() in ((4, 5, 6) if died_before else (0,))
        for step in checkpoints.steps(9):
            assert run.step() == losses[step]
            if step == 5 and dist.get_rank() == 1 and not died_before:
                folder.mkdir()
                os.kill(os.getpid(), signal.SIGKILL)
    assert_same(copied(run.state), copied(unbroken.state))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_killed_run_ends_equal_to_the_unbroken_one(tmp_path, on_disk, kind):
    job = 2, tmp_path, [train_dying_once]
    # Each kind and each place is tested once with a restart by torchrun, and once with a new job.
    if (kind == "ddp") == on_disk.url.startswith("wdcp:"):
        output, status = torchrun(*job, restarts=1, kind=kind, url=on_disk.url)
    else:
        _, status = fork_ranks(*job, kind=kind, url=on_disk.url)
        assert status != 0
        output, status = fork_ranks(*job, kind=kind, url=on_disk.url)

    assert (tmp_path / "train_dying_once").exists()
    assert_passed(2, tmp_path, train_dying_once, output)
    assert status == 0
    assert not verified(on_disk.url).damaged


def outlive_a_rank(folder):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The launcher sends it to the survivors.
    dist.barrier()
    with wdcp.Checkpointer(folder, {"own": torch.ones(9)}, timeout=8) as checkpoints:
        checkpoints.save(1).result()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        checkpoints.save(2)
        with pytest.raises(wdcp.UnavailableError, match=r"Step 2 .* from rank 1 for 8 s"):
            checkpoints.wait()
    print(f"rank {dist.get_rank()} was told", flush=True)
    os._exit(0)


def test_a_rank_that_dies_before_its_upload_is_named_and_commits_nothing(tmp_path):
    output, _ = fork_ranks(3, tmp_path, [outlive_a_rank])

    assert "rank 0 was told" in output, output
    assert "rank 2 was told" in output, output
    assert steps(tmp_path / "outlive_a_rank") == [1]
    with wdcp.Checkpointer(tmp_path / "outlive_a_rank", {"own": torch.zeros(9)}) as restarted:
        assert restarted.resume() == 1
        assert restarted.save(2).result() == 2


def fail_on_one_rank_in_every_life(folder, url, files):
    def fail(*_, **__):
        raise wdcp.StorageError("injected")

    for life in range(4):
        state = {"own": torch.ones(9)}
        with pytest.MonkeyPatch.context() as patch, wdcp.Checkpointer(url, state) as checkpoints:
            if life < 3 and dist.get_rank() == 1:
                patch.setattr(Run, "upload", fail)
            checkpoints.save(checkpoints.resume() + 1)
            if life < 3:
                with pytest.raises(wdcp.StorageError, match="injected"):
                    checkpoints.wait()
            if life < 3 and dist.get_rank() == 0:
                assert len(os.listdir(f"{files}/parts")) == 1


def test_the_parts_of_a_save_that_one_rank_never_finishes_do_not_pile_up(tmp_path, on_disk):
    job = fail_on_one_rank_in_every_life
    output, _ = fork_ranks(2, tmp_path, [job], url=on_disk.url, files=on_disk.files)

    assert_passed(2, tmp_path, job, output)
    assert (steps(on_disk.url), len(os.listdir(f"{on_disk.files}/parts"))) == ([1], 2)


def outlive_a_server(folder, url, server_pid):
    run = parallel("fsdp")
    with wdcp.Checkpointer(url, run.state, max_replay=2) as checkpoints:
        for step in checkpoints.steps(9):
            run.step()
            if step == 4 and dist.get_rank() == 0:
                os.kill(server_pid, signal.SIGKILL)
    resumed = parallel("fsdp", seed=1)
    with wdcp.Checkpointer(url, resumed.state) as checkpoints:
        assert checkpoints.resume() == 9
    assert_same(copied(resumed.state), copied(run.state))


def test_one_of_two_servers_dies_and_no_step_is_lost(tmp_path):
    with Server(tmp_path / "store") as first, Server(tmp_path / "store") as second:
        url = f"wdcp://{first.address},{second.address}/run"
        output, _ = fork_ranks(
            2, tmp_path, [outlive_a_server], url=url, server_pid=first.process.pid
        )
        assert first.process.poll() == -signal.SIGKILL

    assert_passed(2, tmp_path, outlive_a_server, output)
    assert list(replays(tmp_path / "store/run")) == list(range(1, 10))
    assert not verified(tmp_path / "store/run").damaged


def be_preempted(folder):
    rank, received, done = dist.get_rank(), [], []
    signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    state = {"done": done}
    with wdcp.Checkpointer(folder, state) as checkpoints:

        def loop():
            for step in checkpoints.steps(every=10**6, signals=[signal.SIGUSR1]):
                done.append(step)
                # Rank 0 runs well ahead before the signal reaches rank 1 alone.
                if (rank, step) in ((0, 40), (1, 3)):
                    dist.barrier()
                if (rank, step) == (1, 3):
                    os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(0.001)

        with pytest.raises(SystemExit) as stopped:
            loop()

    assert stopped.value.code == 128 + signal.SIGUSR1
    assert received == [signal.SIGUSR1] * rank
    assert steps(folder) == [len(done)]
    assert len(done) > 40
    assert wdcp.load(folder, rank=rank)["done"] == done


def test_a_signal_to_one_rank_stops_all_at_one_durable_step(tmp_path):
    output, _ = fork_ranks(2, tmp_path, [be_preempted])
    assert_passed(2, tmp_path, be_preempted, output)
