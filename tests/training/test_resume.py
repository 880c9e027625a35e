"""The main promise: a killed and resumed run equals the unbroken one."""

import json
import os
import random
import signal

import numpy as np
import pytest
import torch

import wdcp
from tests.forks import launch
from tests.helpers import assert_same, replays, saved_form, tiny


def train_until_killed(url, total, die_in, seed, log):
    run = tiny("amp-clip", seed=seed)
    with log.open("w") as file, wdcp.Checkpointer(url, run.state, max_replay=3) as checkpoints:
        for step in checkpoints.steps(total):
            print(json.dumps([step, run.step(), checkpoints.durable_step]), file=file, flush=True)
            if step == die_in:
                os.kill(os.getpid(), signal.SIGKILL)


def unbroken(recipe, total):
    run = tiny(recipe)
    return [run.step() for _ in range(total)], saved_form(run.state)


@pytest.mark.slow
def test_a_trainer_killed_again_and_again_ends_equal_to_the_unbroken_run(on_disk, tmp_path):
    losses, final = unbroken("amp-clip", 14)
    durable, log = None, tmp_path / "log"
    for die_in in (3, 6, 9, 99):
        seed = die_in if durable else 0  # A resume must not depend on the initial weights.
        statuses = launch(train_until_killed, on_disk.url, 14, die_in, seed, log)
        events = [json.loads(line) for line in log.read_text().splitlines()]

        assert statuses == [0 if die_in == 99 else -signal.SIGKILL]
        assert events[0][0] >= (durable or 0)
        assert [loss for _, loss, _ in events] == losses[events[0][0] : die_in + 1]
        durable = events[-1][2]
    assert_same(wdcp.load(on_disk.url), final)


SLOW_RECIPES = [
    pytest.param(one, marks=pytest.mark.slow) for one in ("fp32-clip", "bf16", "frozen")
]


@pytest.mark.parametrize("recipe", ["fp32", "amp-clip", *SLOW_RECIPES])
def test_a_run_resumed_at_any_step_continues_bit_for_bit(on_disk, recipe):
    losses, final = unbroken(recipe, 8)
    run = tiny(recipe)
    with wdcp.Checkpointer(on_disk.url, run.state, max_replay=3) as checkpoints:
        checkpoints.save(0)
        assert [run.step() for _ in checkpoints.steps(8)] == losses
    assert_same(saved_form(run.state), final)
    assert max(replays(on_disk.url).values()) == 3

    for step in reversed(range(9)):
        wdcp.rollback(on_disk.url, step)
        run = tiny(recipe, seed=1)
        with wdcp.Checkpointer(on_disk.url, run.state) as checkpoints:
            assert checkpoints.resume() == step
        assert [run.step() for _ in range(step, 8)] == losses[step:]
        assert_same(saved_form(run.state), final)


def test_python_numpy_and_torch_each_continue_their_sequence(anywhere):
    def draw():
        return random.gauss(0, 1), np.random.randn(), torch.randn(1).item()

    draw()  # Leaves half a pair of Gaussians cached.
    with wdcp.Checkpointer(anywhere.url, {}) as checkpoints:
        checkpoints.save(1)
        expected = [draw() for _ in range(3)]
    with wdcp.Checkpointer(anywhere.url, {}) as checkpoints:
        checkpoints.resume()
    assert [draw() for _ in range(3)] == expected


def test_saving_and_loading_draw_on_no_global_generator(anywhere):
    def states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state()

    state = {"weights": torch.ones(1000)}
    before = states()
    with wdcp.Checkpointer(anywhere.url, state) as checkpoints:
        for _ in checkpoints.steps(3):
            state["weights"] += 1
    after_saving = states()
    torch.rand(1)
    moved = states()
    wdcp.load(anywhere.url, into=state)

    assert_same(after_saving, before)
    assert_same(states(), moved)


def test_a_learning_rate_drop_due_after_the_resume_comes_at_the_same_step(folder):
    def train(total):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4], gamma=0.5)
        with wdcp.Checkpointer(folder, {"o": optimizer, "s": scheduler}) as checkpoints:
            for _ in checkpoints.steps(total):
                yield optimizer.param_groups[0]["lr"]
                optimizer.step()
                scheduler.step()

    assert [*train(2), *train(6)] == [1, 1, 1, 1, 0.5, 0.5]
