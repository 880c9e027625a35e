"""At every depth of a chain, every value is within its bound."""

import tempfile
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdcp
from tests.codec.test_round_trip import flushing_denormals
from tests.helpers import replays, saved_form, tiny, verified
from tests.training.tolerance.bounds import assert_near
from wdcp.codec.chunks import CHUNK_ELEMENTS

DEPTH = 6
OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "amsgrad": partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
}


def rarely(tensor, *values):
    for value in values:
        tensor.view(-1)[torch.randint(tensor.numel(), (2,))] = value


# Each is applied to a weight, its gradient or a moment.
HAZARDS = {
    "none": lambda tensor: None,
    "outliers": lambda tensor: rarely(tensor, 1e6, 1e18, 3e38),
    "constant": lambda tensor: tensor.fill_(0.5),
    "zero": lambda tensor: tensor.zero_(),
    "idle rows": lambda tensor: tensor[2:].zero_(),
    "denormal": lambda tensor: tensor.uniform_(0, 1).mul_(1e-39),
    "some denormal": lambda tensor: tensor[1:].mul_(1e-37),
    "not finite": lambda tensor: rarely(tensor, torch.nan, torch.inf, -torch.inf),
    "negative": lambda tensor: rarely(tensor, -1.0, -0.0),
}
HAZARD = st.sampled_from(sorted(HAZARDS))


def check_chain(url, state, advance, tolerance, depth=DEPTH):
    """Return how many values were inexact."""
    saved = []
    with wdcp.Checkpointer(url, state, tolerance=tolerance, window=depth + 1) as checkpoints:
        for step in range(depth + 1):
            advance(step)
            saved.append(saved_form(state))
            checkpoints.save(step)
    restored = [wdcp.load(url, step) for step in range(depth + 1)]
    return sum(
        assert_near(restored[step], saved[step], restored[step - 1], tolerance)
        for step in range(1, depth + 1)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 1 << 30),
    tolerance=st.sampled_from([1e-6, 0.05, 0.25, 1, 2]),
    hazards=st.lists(st.tuples(HAZARD, st.integers(0, 3), st.integers(0, DEPTH)), max_size=8),
)
def test_extreme_values_stay_within_their_bounds(dtype, kind, seed, tolerance, hazards):
    torch.manual_seed(seed)
    model = torch.nn.ParameterList(torch.randn(16, 9 + at).to(dtype) for at in range(len(hazards)))
    model.append(torch.randn(40, 8).to(dtype))
    optimizer = OPTIMIZERS[kind](model.parameters())

    @torch.no_grad()
    def advance(step):
        for _ in range(1 + step % 3):
            for weight in model:
                weight.grad = torch.randn_like(weight)
            for weight, (name, target, start) in zip(model, hazards, strict=False):
                HAZARDS[name](weight.grad) if target == 3 and step >= start else None
            optimizer.step()
        for weight, (name, target, start) in zip(model, hazards, strict=False):
            tensors = [weight, *(one for one in optimizer.state[weight].values() if one.shape)]
            HAZARDS[name](tensors[target % len(tensors)]) if target < 3 and step >= start else None

    with tempfile.TemporaryDirectory() as folder:
        inexact = check_chain(folder, {"model": model, "optimizer": optimizer}, advance, tolerance)

    assert inexact or tolerance < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp32-clip", "bf16", "sgd"])
def test_errors_do_not_add_up_along_a_whole_chain_of_real_training(on_disk, recipe):
    run = tiny(recipe)

    assert check_chain(on_disk.url, run.state, lambda _: (run.step(), run.step()), 0.25, depth=16)
    assert replays(on_disk.url)[16] == 16
    assert not verified(on_disk.url).damaged


def test_the_bounds_hold_across_chunks_and_when_the_trainer_flushes_denormals(folder):
    model = torch.nn.Embedding(CHUNK_ELEMENTS // 16 + 7, 32)
    optimizer = torch.optim.AdamW(model.parameters())

    def advance(step):
        model.weight.grad = torch.randn_like(model.weight) * (step == 0)
        model.weight.grad[-20:] = torch.randn(20, 32)
        optimizer.step()
        for moment in ("exp_avg", "exp_avg_sq") if step == 0 else ():
            optimizer.state[model.weight][moment][:100] *= 1e-37

    saved = []
    state = {"model": model, "optimizer": optimizer}
    with flushing_denormals():
        checkpoints = wdcp.Checkpointer(folder, state, tolerance=0.25)
    for step in range(3):
        advance(step)
        saved.append(saved_form(state))
        with flushing_denormals():
            checkpoints.save(step).result()
    checkpoints.close()

    for step in (1, 2):
        assert assert_near(wdcp.load(folder, step), saved[step], wdcp.load(folder, step - 1), 0.25)
