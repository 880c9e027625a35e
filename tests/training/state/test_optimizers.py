"""Optimizers, schedulers and their companions resume bit for bit."""

import contextlib
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import wdcp
from tests.helpers import assert_same, replays, saved_form
from tests.training.state.trips import resume, save

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
} | {
    "momentum": lambda weights: optim.SGD(weights, momentum=0.9, nesterov=True),
    "amsgrad": lambda weights: optim.Adam(weights, amsgrad=True, maximize=True),
    "fused": lambda weights: optim.AdamW(weights, fused=True),
    "tensor_lr": lambda weights: optim.AdamW(weights, lr=torch.tensor(0.01)),
    "LBFGS": lambda weights: optim.LBFGS(weights, lr=0.1, max_iter=2),
}
SCHEDULERS = {
    "ChainedScheduler": lambda o: {"schedulers": [lr_scheduler.StepLR(o, 2)], "optimizer": o},
    "ConstantLR": {"total_iters": 4},
    "CosineAnnealingLR": {"T_max": 5},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "mode": "triangular2"},
    "ExponentialLR": {"gamma": 0.9},
    "LambdaLR": {"lr_lambda": lambda step: 1 / (step + 1)},
    "LinearLR": {},
    "MultiStepLR": {"milestones": [1, 4]},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.9},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 9},
    "PolynomialLR": {},
    "ReduceLROnPlateau": {"patience": 3},
    "SWALR": {"swa_lr": 0.01},
    "SequentialLR": lambda o: {
        "optimizer": o,
        "schedulers": [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)],
        "milestones": [4],
    },
    "StepLR": {"step_size": 2},
}


def training(make_optimizer=optim.AdamW, dtype=torch.float32, sparse=False):
    model = nn.ModuleList(nn.Embedding(32, 16, sparse=sparse, dtype=dtype) for _ in range(2))
    return {"model": model, "optimizer": make_optimizer(model.parameters())}


def backward(state, rows=None, scale=lambda loss: loss):
    rows = torch.randint(32, (8,)) if rows is None else rows
    state["model"].zero_grad()
    loss = sum(one(rows).abs().square().mean() for one in state["model"])
    scale(loss).backward()
    return loss


def step_once(state, step=None):
    rows = torch.randint(32, (8,))
    state["optimizer"].step(lambda: backward(state, rows))


def assert_resumes(url, build, advance=step_once):
    """Run six steps unbroken. Then go on from a delta, a base, and before the first step."""
    torch.manual_seed(0)
    state = build()
    expected = [saved_form(state)]
    with wdcp.Checkpointer(url, state, max_replay=1) as checkpoints:
        checkpoints.save(0)
        for step in checkpoints.steps(6):
            advance(state, step)
            expected.append(saved_form(state))
    assert (replays(url)[2], replays(url)[3]) == (0, 1)
    for start in (3, 2, 0):
        assert_same(wdcp.load(url, start), expected[start])
        wdcp.rollback(url, start)
        state = resume(url, build())
        for step in range(start, 6):
            advance(state, step)
        assert_same(saved_form(state), expected[6])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes(folder, name):
    assert_resumes(folder, lambda: training(OPTIMIZERS[name], sparse=name == "SparseAdam"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "ASGD"])
def test_optimizers_resume_on_weights_of_other_dtypes(folder, name, dtype):
    assert_resumes(folder, lambda: training(OPTIMIZERS[name], dtype))


def test_adam_resumes_on_complex_scalar_and_empty_weights(folder):
    def build():
        weights = torch.randn(64, dtype=torch.complex64), torch.randn(()), torch.randn(0)
        model = nn.ParameterList(weights)
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    def advance(state, step):
        for weight in state["model"]:
            weight.grad = torch.randn_like(weight)
        state["optimizer"].step()

    assert_resumes(folder, build, advance)


def test_sparse_momentum_resumes(folder):
    def train(state):
        for _ in range(2):
            step_once(state)
        return saved_form(state)["model"]

    state = training(OPTIMIZERS["momentum"], sparse=True)
    train(state)
    save(folder, state)
    expected = train(state)
    assert_same(train(resume(folder, training(OPTIMIZERS["momentum"], sparse=True))), expected)


def test_a_fused_optimizer_resumes_on_channels_last_weights(folder):
    def build():
        model = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": optim.AdamW(model.parameters(), fused=True)}

    def advance(state, step):
        state["model"].zero_grad()
        state["model"](torch.randn(1, 4, 5, 5)).square().sum().backward()
        state["optimizer"].step()

    assert_resumes(folder, build, advance)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes(folder, name):
    def build():
        state, options = training(OPTIMIZERS["momentum"]), SCHEDULERS[name]
        optimizer = state["optimizer"]
        options = options(optimizer) if callable(options) else {"optimizer": optimizer, **options}
        return state | {"scheduler": getattr(lr_scheduler, name, swa_utils.SWALR)(**options)}

    def advance(state, step):
        step_once(state)
        state["scheduler"].step(*[1.0] * (name == "ReduceLROnPlateau"))

    assert_resumes(folder, build, advance)


def test_a_grad_scaler_resumes_through_growth_and_overflow(folder):
    def advance(state, step):
        scaler = state["scaler"]
        backward(state, scale=lambda loss: scaler.scale(loss * (torch.inf if step == 4 else 1)))
        scaler.step(state["optimizer"])
        scaler.update()

    assert_resumes(
        folder,
        lambda: training() | {"scaler": torch.amp.GradScaler("cpu", growth_interval=2)},
        advance,
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_an_average_of_the_weights_resumes(folder, frozen):
    def build():
        state, average = training(), swa_utils.get_ema_multi_avg_fn(0.9)
        ema = swa_utils.AveragedModel(state["model"], multi_avg_fn=average)
        return state | {"ema": ema.requires_grad_(not frozen)}

    def advance(state, step):
        step_once(state)
        state["ema"].update_parameters(state["model"])

    assert_resumes(folder, build, advance)


@pytest.mark.parametrize("trained_in", [{0, 1, 4}, {2, 3}, {4, 5}], ids=str)
def test_a_weight_may_be_frozen_and_thawed_and_get_its_moments_late(folder, trained_in):
    def advance(state, step):
        state["model"][0].requires_grad_(step in trained_in)
        step_once(state)

    assert_resumes(folder, training, advance)


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(
    ("weights", "moments"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_a_fresh_optimizer_gets_moments_in_their_saved_dtype(
    folder, weights, moments, with_gradients
):
    state, fresh = training(dtype=weights), training(dtype=weights)
    step_once(state)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for _ in checkpoints.steps(2):
            for held in state["optimizer"].state.values():
                held["exp_avg"], held["exp_avg_sq"] = torch.rand(2, 32, 16, dtype=moments)
    if with_gradients:
        backward(fresh)

    assert_same(saved_form(resume(folder, fresh)), saved_form(state))


def test_a_custom_optimizers_state_keeps_its_types(folder):
    state, fresh = training(optim.SGD), training(optim.SGD)
    held = {"mode": "warm", "array": np.ones(2), "span": range(3), "bytes": b"x"}
    held |= {"window": deque([torch.rand(2).double()], 3), "counts": torch.tensor([2**40 + 1])}
    state["optimizer"].state[state["model"][0].weight] = held | {"inner": OrderedDict(held)}
    save(folder, state)

    assert_same(saved_form(resume(folder, fresh)), saved_form(state))
    assert fresh["optimizer"].state[fresh["model"][0].weight]["window"].maxlen == 3


def test_saves_may_go_in_and_out_of_inference_mode(folder):
    state, expected = training(), []
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step in range(6):
            step_once(state)
            with torch.inference_mode() if step % 3 < 2 else contextlib.nullcontext():
                state["made_here"] = torch.rand(3)
                checkpoints.save(step)
            expected.append(saved_form(state))

    assert_same([wdcp.load(folder, step) for step in range(6)], expected)


def test_a_state_resumed_in_inference_mode_can_be_trained(folder):
    state, fresh = training(), training()
    step_once(state)
    save(folder, state)
    step_once(state)

    with torch.inference_mode():
        resume(folder, fresh)
    step_once(fresh)

    assert_same(saved_form(fresh), saved_form(state))
