"""The first save after a resume is a predicted delta."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

import wdcp
from tests.helpers import assert_same, catalog, replays, saved_form, tiny, verified
from wdcp.history import plan


def train(url, recipe, total, seed=0, skip=(), **options):
    run = tiny(recipe, seed)
    with wdcp.Checkpointer(url, run.state, **options) as checkpoints:
        for step in range(checkpoints.resume(skip), total):
            run.step()
            checkpoints.save(step + 1).result()
        return run, checkpoints.stats


def stored(url, step):
    held = catalog(url)
    return plan.stored_bytes(held, plan.find(held, step))


@pytest.mark.parametrize(
    "recipe",
    ["fp32", *(pytest.param(one, marks=pytest.mark.slow) for one in ("amp-clip", "frozen", "ema"))],
)
def test_it_is_about_as_small_as_in_an_unbroken_run(tmp_path, recipe):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    expected, _ = train(unbroken, recipe, 5)
    train(broken, recipe, 4)  # The rate is still warming up, so it differs at every step.

    train(broken, recipe, 5, seed=1)

    assert replays(broken)[5] == replays(unbroken)[5] == 4
    assert stored(broken, 5) < 1.1 * stored(unbroken, 5)
    assert_same(wdcp.load(broken), saved_form(expected.state))


@pytest.mark.parametrize("skip", ["optimizer", "model.head"])
def test_it_is_a_delta_of_what_was_not_skipped(folder, skip):
    train(folder, "fp32", 2)

    run, _ = train(folder, "fp32", 3, seed=1, skip=skip)

    assert replays(folder)[3] == 2
    assert_same(wdcp.load(folder), saved_form(run.state))
    assert not verified(folder).damaged


@pytest.mark.slow
def test_it_follows_an_approximate_step(folder):
    train(folder, "fp32", 3, tolerance=0.25)
    assert not catalog(folder).timeline[-1].exact

    run, stats = train(folder, "fp32", 4, seed=1)

    assert replays(folder)[4] == 3
    assert stats.why_not_predicted is None
    assert_same(wdcp.load(folder), saved_form(run.state))


def test_a_chain_that_is_full_still_gets_a_base(folder):
    train(folder, "fp32", 3, max_replay=2)
    train(folder, "fp32", 4)
    assert replays(folder) == {1: 0, 2: 1, 3: 2, 4: 0}


@pytest.mark.parametrize(("frozen", "copies"), [(False, 2), (True, 1)])
def test_it_takes_no_more_copies_of_the_state_than_other_saves(folder, frozen, copies):
    weight = torch.nn.Parameter(torch.zeros(16 << 20), requires_grad=not frozen)
    with wdcp.Checkpointer(folder, {"weight": weight}) as checkpoints:
        checkpoints.save(0).result()
        gc.disable()  # The memory must be freed at once, and not at some later collection.
        tracemalloc.start()
        try:
            checkpoints.resume()
            for step in (1, 2, 3):
                weight.data += np.float32(not frozen)
                checkpoints.save(step).result()
            checkpoints.resume()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert copies <= peak / weight.nbytes < copies + 0.9
