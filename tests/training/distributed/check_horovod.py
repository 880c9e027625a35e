"""Real Horovod, which has to be built by hand. pytest collects this file only if it is named."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import horovod.torch as hvd
import torch

import wdcp
from benchmarks.workloads import RECIPES, Training
from tests.helpers import ROOT, assert_same, catalog, no_warnings, saved_form, snippets, steps
from tests.isolated import has_only_loopback

ADDRESS = "127.0.0.1:7410"


def horovodrun(*arguments, ranks=2, cwd=ROOT):
    assert has_only_loopback(), "Run this through `python -m tests.isolated`."
    launcher = ["-m", "horovod.runner.launch", "--gloo", "--network-interface=lo"]
    hosts = [f"--num-proc={ranks}", f"--hosts=localhost:{ranks}"]
    command = [sys.executable, *launcher, *hosts, sys.executable, *map(str, arguments)]
    environment = os.environ | {"RANK0_ADDRESS": ADDRESS, "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] += os.pathsep + str(ROOT)
    return subprocess.run(command, cwd=cwd, env=environment, timeout=300).returncode


def training(seed):
    """A GPT with dropout, where each rank draws its own batches."""

    def optimizer(weights):
        named = [(f"{seed}.{number}", weight) for number, weight in enumerate(weights)]
        return hvd.DistributedOptimizer(torch.optim.AdamW(weights), named)

    run = Training(replace(RECIPES["fp32"], optimizer=optimizer), 192, 1, batch=1, seed=seed)
    torch.manual_seed(100 * seed + hvd.rank())
    return run


@no_warnings()
def train(url, life, signal_at=None, signal_name=None):
    hvd.init()
    run, group = training(seed=int(life)), (hvd.rank(), hvd.size(), ADDRESS)
    state = run.state | {"model": wdcp.Replicated(run.model)}
    with wdcp.Checkpointer(url, state, group=group) as checkpoints:
        assert bool(checkpoints.resume()) == bool(int(life))
        for step in checkpoints.steps(12):
            run.step()
            if str(step) == signal_at and hvd.rank() == hvd.size() - 1:
                Path(f"{url}.{signal_name}").touch()
                os.kill(os.getpid(), signal.Signals[signal_name])
    assert checkpoints.stats.why_not_predicted is None
    unbroken = training(seed=0)
    for _ in range(12):
        unbroken.step()
    assert_same(saved_form(run.state), saved_form(unbroken.state))


def test_a_killed_and_preempted_run_ends_equal_to_the_unbroken_one(tmp_path):
    url = tmp_path / "run"
    assert horovodrun("-m", __name__, url, 0, 4, "SIGKILL")
    assert horovodrun("-m", __name__, url, 1, 7, "SIGTERM")
    assert steps(url)[-1] in (8, 9)
    assert horovodrun("-m", __name__, url, 2) == 0

    assert sorted(path.name for path in tmp_path.glob("run.*")) == ["run.SIGKILL", "run.SIGTERM"]
    assert steps(url)[-1] == 12


def test_the_manuals_script_stores_its_state_once_and_resumes_on_three_ranks(tmp_path):
    _, script = snippets("docs/mpi.md", "python")
    stored = {}
    for ranks in (1, 2):
        (folder := tmp_path / str(ranks)).mkdir()
        assert horovodrun("-c", script, ranks=ranks, cwd=folder) == 0
        stored[ranks] = sum(one.stat().st_size for one in folder.glob("runs/horovod/parts/*"))
    print(stored)
    assert stored[2] < 1.05 * stored[1]

    assert horovodrun("-c", script.replace("(20)", "(21)"), ranks=3, cwd=folder) == 0
    *_, before, after = catalog(folder / "runs/horovod").timeline
    assert [(one.step, len(one.parts)) for one in (before, after)] == [(20, 2), (21, 3)]


if __name__ == "__main__":
    train(*sys.argv[1:])
