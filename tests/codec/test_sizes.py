"""What real training costs to store, with all metadata counted."""

import pytest
import torch

import wdcp
from benchmarks.workloads import Training
from tests.helpers import assert_same, catalog, files, replays, saved_form
from wdcp.history import plan


def delta_ratio(url, state, step, warm_up=20):
    """The worst ratio of a few deltas, after checking that the last of them restores."""
    for _ in range(warm_up):
        step()
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(4):
            step()
    assert_same(wdcp.load(url), saved_form(state))
    held = catalog(url)
    return min(
        plan.state_bytes(held, one) / plan.stored_bytes(held, one) for one in held.timeline[1:]
    )


@pytest.mark.parametrize(
    ("recipe", "least"),
    [("fp32", 3.4), ("fp32-clip", 3.4), ("amp", 8), ("amp-clip", 8), ("amp-clip-accumulate", 5.6)],
)
def test_deltas_are_small(folder, recipe, least):
    run = Training(recipe, layers=2)
    assert delta_ratio(folder, run.state, run.step) >= least


def test_a_learning_rate_set_before_the_step_is_predicted_too(folder):
    run = Training("fp32", width=128, layers=2)
    rates = iter(torch.linspace(1e-4, 1e-3, 30).tolist())
    run.scheduler.step = lambda: None

    def step():
        run.optimizer.param_groups[0]["lr"] = next(rates)
        run.step()

    assert delta_ratio(folder, {"model": run.model, "optimizer": run.optimizer}, step) >= 3.3


def test_each_of_two_optimizers_is_predicted(folder):
    first, second = Training("fp32", width=128, layers=1), Training("amp-clip", width=128, layers=1)
    state = {"first": first.state, "second": second.state}
    for _ in range(20):
        first.step(), second.step()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for _ in checkpoints.steps(2):
            first.step(), second.step()

    held = catalog(folder)
    assert (
        plan.state_bytes(held, held.timeline[1]) / plan.stored_bytes(held, held.timeline[1]) > 4.3
    )


def test_stored_bytes_counts_every_byte_that_a_save_adds(folder):
    run = Training("fp32", width=32, layers=1)
    with wdcp.Checkpointer(folder, run.state) as checkpoints:
        checkpoints.save(0).result()
        before = files(folder)
        run.step()
        checkpoints.save(1)

    added = sum(len(data) for path, data in files(folder).items() if path not in before)
    held = catalog(folder)
    assert plan.stored_bytes(held, held.timeline[1]) == added


def test_frozen_weights_are_on_disk_once_across_bases_and_resumes(on_disk):
    for total in (12, 24):
        run = Training("frozen")
        options = {"window": 4, "max_replay": 2, "keep_older": 2}
        with wdcp.Checkpointer(on_disk.url, run.state, **options) as checkpoints:
            for _ in checkpoints.steps(total):
                run.step()

    frozen = sum(one.nbytes for one in run.model.parameters() if not one.requires_grad)
    sizes = sorted(map(len, files(on_disk.files).values()))
    assert list(replays(on_disk.url).values()).count(0) >= 3
    assert sizes[-1] < frozen
    assert sum(sizes[:-1]) < frozen / 2
    assert_same(wdcp.load(on_disk.url), saved_form(run.state))


def test_a_small_constant_does_not_keep_an_old_base_on_disk(folder):
    state = {"moving": torch.randn(100_000), "constant": torch.randn(100)}
    with wdcp.Checkpointer(folder, state, window=1, max_replay=0, keep_older=0) as checkpoints:
        for _ in checkpoints.steps(3):
            state["moving"].normal_()

    assert len(catalog(folder).parts) == 1
