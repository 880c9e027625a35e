"""The stored size of real training runs, including all metadata."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import wdcp
from benchmarks.workloads import RECIPES, Training
from tests.helpers import assert_same, catalog, files, replays, saved_form
from wdcp.codec.predictors.gradient import find_scale
from wdcp.history import plan


def delta_ratio(url, state, step, settling=0):
    """Train 20 steps, save, check the last restore, and return the worst ratio of three deltas."""
    for _ in range(20):
        step()
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(4 + settling):
            step()
    assert_same(wdcp.load(url), saved_form(state))
    held = catalog(url)
    return min(
        plan.state_bytes(held, ckpt) / plan.stored_bytes(held, ckpt) for ckpt in held.timeline[-3:]
    )


MIN_RATIO = {
    "fp32": 3.4,
    "fp32-clip": 3.4,
    "amp": 8,
    "amp-clip": 8,
    "amp-clip-accumulate": 5.6,
    "fp16": 6.5,
    "bf16": 4.2,
    "adam-l2-amp": 8,
    "sgd": 2.3,
    "sgd-amp": 5.3,
}
FAST = ("fp32", "amp", "sgd")
RECIPE_CASES = [
    pytest.param(recipe, marks=() if recipe in FAST else pytest.mark.slow) for recipe in MIN_RATIO
]


@pytest.mark.parametrize("recipe", RECIPE_CASES)
def test_deltas_are_small(folder, recipe):
    run = Training(recipe, layers=1)
    assert delta_ratio(folder, run.state, run.step) >= MIN_RATIO[recipe]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["amp-clip", "bf16", "sgd-amp"])
@pytest.mark.parametrize("variant", ["fused", "foreach"])
def test_every_variant_of_an_optimizer_is_predicted(folder, recipe, variant):
    optimizer = partial(RECIPES[recipe].optimizer, **{variant: True})
    run = Training(replace(RECIPES[recipe], optimizer=optimizer), layers=1)
    assert delta_ratio(folder, run.state, run.step) >= MIN_RATIO[recipe]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "least"), [("ema", 3.4 * 16 / 12), ("masters", 8 * 14 / 12)])
def test_averages_and_rounded_copies_cost_next_to_nothing(folder, recipe, least):
    run = Training(recipe, layers=1)
    assert delta_ratio(folder, run.state, run.step, settling=2) >= least


@pytest.mark.slow
def test_an_average_made_by_multiplying_and_adding_is_predicted(folder):
    run = Training("fp32", layers=1)
    averages = run.state["averages"] = [weight.detach().clone() for weight in run.trained]

    def step():
        run.step()
        for average, weight in zip(averages, run.trained, strict=True):
            average.mul_(0.995).add_(weight.detach(), alpha=0.005)

    assert delta_ratio(folder, run.state, step, settling=2) >= 5


def test_a_step_that_the_scaler_skips_is_free_and_the_next_is_predicted(folder):
    run = Training("fp16", layers=1)
    for _ in range(20):
        run.step()
    with wdcp.Checkpointer(folder, run.state) as checkpoints:
        for step in checkpoints.steps(3):
            run.scaler.update(2.0**60 if step == 1 else 2.0**14) if step else None
            run.step()

    held = catalog(folder)
    _, skipped, after = (
        plan.state_bytes(held, ckpt) / plan.stored_bytes(held, ckpt) for ckpt in held.timeline
    )
    assert skipped > 500
    assert after > 6.5
    assert_same(wdcp.load(folder), saved_form(run.state))


def test_embedding_rows_without_a_gradient_cost_next_to_nothing(folder):
    model = torch.nn.Embedding(20_000, 64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(rows=64):
        optimizer.zero_grad()
        (model(torch.randint(20_000, (rows,))) * torch.randn(rows, 64)).sum().backward()
        optimizer.step()

    step(100_000)  # So that idle rows have moments, which go on moving their weights.
    assert delta_ratio(folder, {"model": model, "optimizer": optimizer}, step) > 340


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


@pytest.mark.slow
def test_frozen_weights_are_on_disk_once_across_bases_and_resumes(on_disk):
    for total in (12, 24):
        run = Training("frozen")
        options = {"window": 4, "max_replay": 2, "keep_older": 2}
        with wdcp.Checkpointer(on_disk.url, run.state, **options) as checkpoints:
            for _ in checkpoints.steps(total):
                run.step()

    frozen = sum(tensor.nbytes for tensor in run.model.parameters() if not tensor.requires_grad)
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


def test_the_clipping_scale_is_found_when_some_gradients_are_not_short():
    generator = torch.Generator().manual_seed(0)
    for _ in range(400):
        scale = 1 + torch.rand((), generator=generator)
        gradients = torch.randn(32, generator=generator)
        gradients[2:] = gradients[2:].bfloat16()

        assert find_scale((gradients * scale).numpy()) == pytest.approx(scale.item(), rel=1e-6)
