"""Trainers, servers and followers in processes of their own, which are killed and interrupted."""

import hashlib
import json
import os
import signal
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist

import wdcp
from benchmarks.servers import Server
from tests import forks
from tests.conftest import compile_kernels
from tests.following.helpers import Trainer, evaluator, until
from tests.helpers import assert_same, raw_bytes, steps, tiny
from tests.training.distributed.jobs import gathered, parallel
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.repository.tasks import Task

pytestmark = pytest.mark.slow


def digest(weights):
    """Hash a `state_dict` in bfloat16, to a number that a metric can hold."""
    data = b"".join(raw_bytes(weights[name].bfloat16()) for name in sorted(weights))
    return int.from_bytes(hashlib.sha256(data).digest()[:6])


def train(url, total, life):
    run = tiny()
    with wdcp.Checkpointer(url, run.state, max_replay=3, window=4) as checkpoints:
        for _ in checkpoints.steps(total):
            torch.rand(life)  # A step that is trained again gets other weights.
            run.step()
            checkpoints.log(digest=digest(run.model.state_dict()))


def evaluate(url, timeout=1):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    model = evaluator()
    for record, _ in wdcp.follow(url, into={"model": model}, timeout=timeout):
        same = digest(model.state_dict()) == record.metrics.get("digest")
        print(json.dumps({"step": record.step, "kind": record.kind, "same": same}), flush=True)


class Parties:
    """Starts processes, and reads what the followers among them have printed."""

    def __init__(self, folder, stack):
        self._output, self._errors, self._stack = folder / "output", folder / "errors", stack
        self._output.touch()
        self._errors.touch()

    def start(self, function, *arguments):
        started = forks.process(partial(function, *arguments), {}, self._output, self._errors)
        started.start()
        self._stack.callback(started.kill)
        return started

    def errors(self):
        return self._errors.read_text()

    def followed(self):
        return [json.loads(line) for line in self._output.read_text().split("\n")[:-1]]

    def follow_more(self, count):
        wanted = len(self.followed()) + count
        until(lambda: len(self.followed()) >= wanted or "Traceback" in self.errors())
        assert "Traceback" not in self.errors(), self.errors()


@pytest.fixture
def parties(tmp_path):
    compile_kernels()
    with ExitStack() as stack:
        yield Parties(tmp_path, stack)


def kill(process):
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("served", [False, True], ids=["folder", "server"])
def test_every_step_is_exact_through_kills_of_each_party_and_a_rollback(parties, tmp_path, served):
    with ExitStack() as stack:
        server = served and stack.enter_context(Server(tmp_path / "store"))
        url = server.url("run") if server else tmp_path / "run"
        follower = parties.start(evaluate, url)
        until(lambda: "has no checkpoint yet" in parties.errors())
        trainer = parties.start(train, url, None, 1)
        while {one["kind"] for one in parties.followed()[1:]} != {"base", "delta"}:
            parties.follow_more(6)

        kill(trainer)
        trainer = parties.start(train, url, None, 2)
        parties.follow_more(6)

        if server:
            server.kill()
            until(lambda: "The follower keeps trying" in parties.errors())  # Past its timeout.
            server.start()
            parties.follow_more(6)

        kill(follower)
        follower = parties.start(evaluate, url)
        parties.follow_more(6)

        kill(trainer)
        until(lambda: parties.followed()[-1]["step"] == steps(url)[-1])
        wdcp.rollback(url, back := steps(url)[-2])
        until(lambda: parties.followed()[-1]["step"] == back)
        trainer = parties.start(train, url, back + 6, 3)
        for process in (trainer, follower):
            process.join(120)
            assert process.exitcode == 0, parties.errors()

    followed = parties.followed()
    assert all(one["same"] for one in followed)
    assert followed[-1]["step"] == back + 6


@pytest.mark.parametrize("where", ["folder", "server", "frozen server"])
def test_ctrl_c_ends_a_follower_that_waits(parties, tmp_path, server, where):
    url = tmp_path / "run" if where == "folder" else server.url(tmp_path.name)
    with Trainer(url) as trainer:
        trainer.advance()
    follower = parties.start(evaluate, url, 300)
    until(parties.followed)

    with ExitStack() as stack:
        if where == "frozen server":
            stack.enter_context(server.frozen())
            follower.join(0.5)  # By now it is within a call.
        os.kill(follower.pid, signal.SIGINT)
        follower.join(60)

    assert follower.exitcode == 1
    assert parties.errors().count("Traceback") == 1
    assert parties.errors().endswith("KeyboardInterrupt\n")


def train_and_follow_on_ranks(folder, url, kind):
    """Each rank follows the run into a model that is laid out as the trainer's is."""
    run, other = parallel(kind), parallel(kind, seed=1)
    followed = wdcp.follow(url, into={"model": other.model})
    with wdcp.Checkpointer(url, run.state, max_replay=2) as checkpoints:
        start = checkpoints.resume()
        for step in range(start + 1, start + 5):
            run.step()
            weights = gathered({"model": run.model})
            checkpoints.save(step, {"digest": digest(weights["model"])}).result()
            assert next(followed)[0].step == step
            assert_same(gathered({"model": other.model}), weights)
            dist.barrier()
            # The follower outside must not skip this step.
            until((folder.parent / f"followed-{step}").exists)


def test_a_run_is_followed_as_its_ranks_and_layout_change(on_disk, tmp_path):
    compile_kernels()

    def follow():
        seen = []
        for record, state in wdcp.follow(on_disk.url, only="model", dtype="bfloat16"):
            seen.append((record.ranks, digest(state["model"]) == record.metrics["digest"]))
            (tmp_path / f"followed-{record.step}").touch()
            if record.step == 8:
                break
        return seen

    following = Task(follow, "test-follower")
    for ranks, kind in ((2, "ddp"), (3, "fsdp")):
        work = train_and_follow_on_ranks
        output, _ = fork_ranks(ranks, tmp_path, [work], url=on_disk.url, kind=kind)
        assert_passed(ranks, tmp_path, work, output)

    assert following.result(60) == [(2, True)] * 4 + [(3, True)] * 4
