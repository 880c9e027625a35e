"""Two real ranks share one staging folder."""

import os
import shutil
import signal

import pytest
import torch.distributed as dist

import wdcp
from benchmarks.servers import Server
from tests.helpers import assert_same, steps, verified
from tests.staging.links import link_to
from tests.training.distributed.jobs import copied, parallel
from tests.training.distributed.launch import assert_passed, fork_ranks

pytestmark = pytest.mark.slow


def train_dying_once(folder, kind, url, staging):
    unbroken = parallel(kind)
    losses = [unbroken.step() for _ in range(9)]
    died_before = folder.exists()
    run = parallel(kind, seed=died_before)
    options = {"staging": staging, "max_replay": 3, "timeout": 20}
    with link_to(url) as link, wdcp.Checkpointer(url, run.state, **options) as checkpoints:
        assert checkpoints.resume() in ((5, 6) if died_before else (0,))
        for step in checkpoints.steps(9):
            assert run.step() == losses[step]
            if step == 1:
                checkpoints.wait()
                link.down = True
            if step == 6 and not died_before:
                dist.barrier()
                folder.mkdir(exist_ok=True)
                os.kill(os.getpid(), signal.SIGKILL)
    assert checkpoints.durable_step == 9
    assert_same(copied(run.state), copied(unbroken.state))
    if staging and (uploaded := [path for path in link.written if path.endswith(".part")]):
        assert dist.get_rank() == 0 or all("-r1-" in path for path in uploaded)
        folder.with_name(f"uploaded-by-{dist.get_rank()}").touch()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_resume_from_staged_steps_and_each_forwards_its_parts(tmp_path, folder, fast, kind):
    job = {"kind": kind, "url": str(folder), "staging": str(fast)}
    assert fork_ranks(2, tmp_path, [train_dying_once], **job)[1]
    assert steps(folder) == [1]

    output, status = fork_ranks(2, tmp_path, [train_dying_once], **job)
    assert_passed(2, tmp_path, train_dying_once, output)
    assert status == 0
    assert len(list(tmp_path.glob("uploaded-by-*"))) == 2
    assert not verified(folder).damaged
    assert not list(fast.iterdir())


def test_ranks_stage_through_a_server(tmp_path, fast):
    with Server(tmp_path / "store", "--staging", str(fast)) as server:
        job = {"kind": "fsdp", "url": server.url("run"), "staging": None}
        assert fork_ranks(2, tmp_path, [train_dying_once], **job)[1]
        output, _ = fork_ranks(2, tmp_path, [train_dying_once], **job)

    assert_passed(2, tmp_path, train_dying_once, output)
    assert steps(tmp_path / "store/run")[-1] == 9
    assert not verified(tmp_path / "store/run").damaged


def train_with_a_folder_each(folder):
    run, staging = parallel("ddp"), folder.with_name(f"fast-{dist.get_rank()}")
    with wdcp.Checkpointer(folder, run.state, staging=staging) as checkpoints:
        for step in checkpoints.steps(4):
            run.step()
            assert step < 2 or checkpoints.durable_step == checkpoints.staged_step
    assert steps(folder) == [1, 2, 3, 4]


def lose_the_folder_at_the_end(folder):
    run, staging = parallel("fsdp"), folder.with_name("fast")
    with link_to(folder) as link, wdcp.Checkpointer(folder, run.state, staging=staging) as saving:
        for step in range(4):
            run.step()
            saving.save(step).result()
            saving.wait() if step == 0 else None
            link.down = True
        dist.barrier()
        shutil.rmtree(staging, ignore_errors=True)
        dist.barrier()
        link.down = False
    assert steps(folder) == [0, 3]
    assert not verified(folder).damaged


def wait_on_one_rank_only(folder):
    run, staging = parallel("ddp"), folder.with_name("fast")
    with wdcp.Checkpointer(folder, run.state, staging=staging) as checkpoints:
        for step in range(4):
            run.step()
            checkpoints.save(step)
            if step % 2 == dist.get_rank():
                checkpoints.wait()
                assert checkpoints.durable_step == step <= steps(folder)[-1]


def test_ranks_get_every_step_stored_whatever_their_folders(tmp_path):
    functions = [train_with_a_folder_each, lose_the_folder_at_the_end, wait_on_one_rank_only]
    output, _ = fork_ranks(2, tmp_path, functions)

    for function in functions:
        assert_passed(2, tmp_path, function, output)
    assert "not every rank could write to it" in output
