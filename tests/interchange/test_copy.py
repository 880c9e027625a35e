import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import wdcp
from tests.helpers import assert_same, catalog, files, replays, saved_form, tiny, verified
from tests.interchange.helpers import run
from tests.training.distributed.jobs import copied, gathered
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.repository.client import Run


def train(url, steps, seed=0, **options):
    job = tiny(seed=seed)
    with wdcp.Checkpointer(url, job.state, **options) as checkpoints:
        for step in checkpoints.steps(steps):
            job.step()
            checkpoints.report(accuracy=[1, 2, 9, 3, 4][step])
    return saved_form(job.state)


def test_a_copy_goes_there_and_back_and_resumes_as_the_original(anywhere, tmp_path):
    first, last = tmp_path / "first", tmp_path / "last"
    unbroken = train(first, 5, keep_best=("accuracy", "max", 1))

    run("copy", first, anywhere.url, "--best")
    run("copy", anywhere.url, last)

    assert replays(first)[3] == 2
    assert replays(anywhere.url) == replays(last) == {3: 0}
    assert catalog(last).timeline[0].metrics == {"accuracy": 9}
    assert catalog(last).settings == catalog(first).settings
    assert not verified(anywhere.url).damaged
    assert_same(train(last, 5, seed=1), unbroken)


def test_an_approximate_step_stays_labelled_wherever_it_goes(folder, tmp_path):
    train(folder, 4, tolerance=0.25)
    run("copy", folder, tmp_path / "copy", "--step", 3)
    run("restore", tmp_path / "copy", "-o", tmp_path / "export")
    run("import", tmp_path / "export", tmp_path / "imported")

    assert_same(wdcp.load(tmp_path / "copy"), wdcp.load(folder, 3))
    for name in ("copy", "imported"):
        assert [(ckpt.step, ckpt.tolerance) for ckpt in catalog(tmp_path / name).timeline] == [
            (3, 0.25)
        ]


def test_a_run_that_has_checkpoints_is_never_the_target(folder, tmp_path, monkeypatch):
    train(folder, 2)
    before = files(folder)
    with pytest.raises(wdcp.ConflictError, match="Name a new run"):
        run("copy", folder, folder, "--step", 1)
    assert files(folder) == before

    commit, theirs = Run.commit, []

    def after_a_trainer(self, change):
        monkeypatch.undo()
        theirs.append(train(tmp_path / "raced", 1, seed=1))
        return commit(self, change)

    monkeypatch.setattr(Run, "commit", after_a_trainer)
    with pytest.raises(wdcp.WdcpError):
        run("copy", folder, tmp_path / "raced")
    assert_same(wdcp.load(tmp_path / "raced"), theirs[0])


def test_damage_is_not_copied(folder, tmp_path):
    train(folder, 2)
    with (folder / "parts" / catalog(folder).timeline[0].parts[0]).open("r+b") as file:
        file.write(b"damage")

    with pytest.raises(wdcp.DamagedError):
        run("copy", folder, tmp_path / "copy")
    assert not catalog(tmp_path / "copy").number


def sharded(seed):
    torch.manual_seed(seed)
    model = fully_shard(nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 1)))
    torch.manual_seed(seed + 10 * dist.get_rank())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 8)).square().mean().backward()
    state["optimizer"].step()


def on_rank_zero(*arguments):
    dist.barrier()
    if not dist.get_rank():
        run(*arguments)
    dist.barrier()


def finish(url, state, steps):
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(steps):
            step(state)
    return gathered(copied(state))


def copy_keeps_every_ranks_state(folder):
    unbroken = finish(folder / "first", sharded(0) | {"own": dist.get_rank()}, 3)
    on_rank_zero("copy", folder / "first", folder / "copy", "--step", 2)

    assert_same(finish(folder / "copy", sharded(1) | {"own": None}, 3), unbroken)


def sharded_dcp_resumes_sharded(folder):
    step(old := sharded(0))
    model, optimizer = get_state_dict(old["model"], old["optimizer"])
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "dcp")
    on_rank_zero("import", folder / "dcp", folder / "run", "--step", 1)

    new, random = sharded(1), torch.get_rng_state()
    step(old)
    torch.set_rng_state(random)
    assert_same(finish(folder / "run", new, 2), gathered(copied(old)))


@pytest.mark.slow
def test_two_ranks_resume_from_a_copy_and_from_dcp(tmp_path):
    functions = [copy_keeps_every_ranks_state, sharded_dcp_resumes_sharded, trainer_ranks_draw_on]
    output, _ = fork_ranks(2, tmp_path, functions)
    for function in functions:
        assert_passed(2, tmp_path, function, output)


def trainer_ranks_draw_on(folder):
    """Each rank writes what a Trainer's would."""
    source, rank = folder / "checkpoint-4", dist.get_rank()
    source.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    torch.manual_seed(rank)
    states = {"python": random.getstate(), "numpy": np.random.get_state()}
    torch.save(states | {"cpu": torch.get_rng_state()}, source / f"rng_state_{rank}.pth")
    expected = torch.rand(3)
    if not rank:
        for name in ("pytorch_model.bin", "optimizer.pt", "scheduler.pt"):
            torch.save(model.state_dict() if "model" in name else {}, source / name)
        (source / "trainer_state.json").write_text('{"global_step": 4}')
    on_rank_zero("import", source, folder / "run")

    live = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
    with wdcp.Checkpointer(folder / "run", {"model": live}) as checkpoints:
        checkpoints.save(checkpoints.resume() + 1)
    assert_same(torch.rand(3), expected)
    assert_same(wdcp.load(folder / "run", 5)["model"], model.state_dict())
