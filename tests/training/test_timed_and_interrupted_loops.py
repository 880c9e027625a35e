"""Saving by the clock, `log()`, and running a loop again after one of its steps was interrupted."""

from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest
import torch

import wdcp
from tests.helpers import catalog, steps


@pytest.mark.parametrize("every", ["10m", "600 s", timedelta(minutes=10)])
def test_a_duration_saves_at_the_first_step_that_ends_after_it(folder, every):
    now = 0
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        checkpoints._stats.clock = lambda: now
        for step in checkpoints.steps(10, every):
            now += 700 if step in (6, 7) else 240
            if step == 4:
                assert checkpoints.stats.every == 3

    assert steps(folder) == [3, 6, 7, 8, 10]


@pytest.mark.parametrize("every", ["100", "", "soon", "0s", "9e99w", timedelta(-1), 1.5, None])
def test_an_interval_that_is_unclear_is_refused(folder, every):
    with wdcp.Checkpointer(folder, {}) as checkpoints, pytest.raises(wdcp.UsageError, match="10m"):
        checkpoints.steps(3, every)


def test_logged_metrics_go_to_the_next_save_and_cause_none(folder):
    with wdcp.Checkpointer(folder, {}) as checkpoints:
        for step in checkpoints.steps(6, every=3):
            if step < 2:
                checkpoints.log(loss=step)
        checkpoints.log(loss=7, accuracy=1)
        checkpoints.save(7, {"loss": 8})

    held = {one.step: one.metrics for one in catalog(folder).timeline}
    assert held == {3: {"loss": 1}, 6: {}, 7: {"loss": 8, "accuracy": 1}}


def counting(kind):
    """A state, a function that trains it, and one that counts its updates from its weight."""
    if kind == "numpy":
        weight = np.zeros(1)
        return {"weight": weight}, lambda: weight.__isub__(1), lambda: -weight[0]
    model = torch.nn.Linear(1, 1, bias=False)
    weight = torch.nn.init.zeros_(model.weight)
    weight.grad = torch.ones(1, 1)
    if kind == "by hand":
        return {"model": model}, lambda: weight.detach().sub_(1), lambda: -round(weight.item())
    optimizer = {
        "sgd": lambda: torch.optim.SGD([weight], 1),
        "fused": lambda: torch.optim.Adam([weight], 1, fused=True),
    }[kind]()
    return {"model": model, "all": [optimizer]}, optimizer.step, lambda: -round(weight.item())


def interrupt(checkpoints, train, at):
    with suppress(KeyboardInterrupt):
        for step in checkpoints.steps(6, every=2):
            train()
            if step == at:
                raise KeyboardInterrupt


@pytest.mark.parametrize("way_out", [lambda one: one.resume(), lambda one: one.save(4)])
@pytest.mark.parametrize("kind", ["sgd", "fused", "by hand", "numpy"])
def test_a_step_that_trained_and_was_not_counted_stops_the_next_loop(folder, kind, way_out):
    state, train, updates = counting(kind)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        interrupt(checkpoints, train, at=3)
        checkpoints.wait()
        for _ in range(2):
            with pytest.raises(wdcp.UsageError, match=r"save\(4\).*resume\(\)"):
                checkpoints.steps(6)
        way_out(checkpoints)
        interrupt(checkpoints, train, at=None)

    assert updates() == steps(folder)[-1] == 6


def test_resuming_without_a_checkpoint_does_not_undo_an_interrupted_step(folder):
    state, train, _ = counting("sgd")
    with wdcp.Checkpointer(folder, state) as checkpoints:
        interrupt(checkpoints, train, at=0)
        assert checkpoints.resume() == 0
        with pytest.raises(wdcp.UsageError, match="start over"):
            checkpoints.steps(6)


@pytest.mark.parametrize("kind", ["sgd", "fused", "by hand", "numpy"])
def test_a_break_before_training_lets_the_next_loop_go_on(folder, kind):
    state, train, updates = counting(kind)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step in checkpoints.steps(every=2):
            state["seen"] = step
            if step == 3:
                break
            train()
        train()  # What the script does between its loops is its own choice.
        interrupt(checkpoints, train, at=None)

    assert (updates(), steps(folder)) == (7, [2, 4, 6])
