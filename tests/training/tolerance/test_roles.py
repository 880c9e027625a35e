"""Which of an optimizer's tensors a tolerance applies to, with and without helpful names."""

from functools import partial

import pytest
import torch
from torch import optim

import wdcp
from tests.helpers import saved_form
from tests.training.tolerance.bounds import assert_near_move, assert_near_state


class Lion(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            m = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
            weight.sub_(m.lerp(weight.grad, 0.1).sign(), alpha=1e-4)
            m.lerp_(weight.grad, 0.01)


class Compensated(optim.Optimizer):
    """SGD with momentum, Kahan's summation and a copy of the weights."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, before = self.state[weight], weight.clone()
            state["momentum"] = 0.9 * state.get("momentum", 0) + weight.grad
            update = state.get("kahan", 0) - 0.01 * state["momentum"]
            weight.add_(update)
            state["kahan"], state["master"] = update - (weight - before), weight.clone()


class Unnamed(optim.Optimizer):
    """Shows another optimizer's tensors in reverse order, under numbers and with no settings."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner, self.keys = inner, {}

    def step(self):
        self.inner.step()
        for weight, state in self.inner.state.items():
            self.keys = {key: f"s{at}" for at, key in enumerate(reversed(state))}
            self.state[weight] = {number: state[key] for key, number in self.keys.items()}


ADAM = {"first": "exp_avg", "second": "exp_avg_sq"}
MOMENTUM = {"momentum": "momentum_buffer"}
OPTIMIZERS = {
    "adamw": (optim.AdamW, ADAM),
    "radam": (optim.RAdam, ADAM),
    "nadam": (optim.NAdam, ADAM),
    "amsgrad": (
        partial(optim.Adam, betas=(0.9, 0.95), amsgrad=True),
        ADAM | {"maximum": "max_exp_avg_sq"},
    ),
    "sgd": (partial(optim.SGD, lr=0.01, momentum=0.9), MOMENTUM),
    "muon": (lambda weights: optim.Muon(weights, ns_steps=1), MOMENTUM),
    "lion": (Lion, {"momentum": "exp_avg"}),
    "rmsprop": (optim.RMSprop, {"second": "square_avg"}),
    "centred": (
        partial(optim.RMSprop, alpha=0.7, centered=True),
        {"first": "grad_avg", "second": "square_avg"},
    ),
    "compensated": (Compensated, {"momentum": "momentum"}),
    "rprop": (optim.Rprop, {}),
}


@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@torch.no_grad()
def test_moments_are_approximate_and_other_state_is_exact(folder, kind, named):
    torch.manual_seed(0)
    make, roles = OPTIMIZERS[kind]
    weight = torch.nn.Parameter(0.02 * torch.randn(64, 48))
    optimizer = make([weight]) if named else Unnamed(make([weight]))
    state = {"weight": weight, "optimizer": optimizer}
    scales, drift = 0.1 * torch.randn(64, 1).exp(), torch.randn(64, 48)
    with wdcp.Checkpointer(folder, state, tolerance=0.25) as checkpoints:
        for step in range(1, 61):
            weight.grad = scales * (torch.randn_like(weight) + drift)
            optimizer.step()
            if step % 20 == 0:
                checkpoints.save(step)

    sides = wdcp.load(folder), saved_form(state), wdcp.load(folder, 40)
    states = [side["optimizer"]["state"][0] for side in sides]
    roles = roles if named else {role: optimizer.keys[key] for role, key in roles.items()}
    assert assert_near_move(*(side["weight"] for side in sides), 0.25)
    assert all(assert_near_state(*states, 0.25, roles).values())
    restored = {role: states[0][key] for role, key in roles.items()}
    if kind == "amsgrad":
        assert (restored["maximum"] >= restored["second"]).all()
    if kind == "centred":
        assert (restored["second"] >= restored["first"].square()).all()


@torch.no_grad()
def test_a_second_moment_under_the_first_ones_name_stays_positive(folder):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(64, 48))
    optimizer = optim.SGD([weight])
    with wdcp.Checkpointer(folder, {"w": weight, "o": optimizer}, tolerance=2) as checkpoints:
        for step in range(2):
            gradient = torch.randn_like(weight)
            optimizer.state[weight] = {"exp_avg": gradient.square(), "exp_avg_sq": gradient}
            weight.sub_(gradient.sign())
            checkpoints.save(step)

    assert (wdcp.load(folder)["o"]["state"][0]["exp_avg"] > 0).all()


def test_adams_moments_are_rounded_even_where_centred_rmsprops_could_not_be(folder):
    torch.manual_seed(0)
    weight = torch.randn(20_000)
    state = {"weight": weight, "optimizer": (adam := optim.Adam([weight]))}
    with wdcp.Checkpointer(folder, state, tolerance=0.25) as checkpoints:
        for step in range(1, 21):
            weight.grad = torch.randn_like(weight)
            adam.step()
            if step % 10 == 0:
                checkpoints.save(step)

    live, stored = adam.state[weight], wdcp.load(folder)["optimizer"]["state"][0]
    was, now = (one["exp_avg"] ** 2 <= one["exp_avg_sq"] for one in (live, stored))
    assert (was & ~now).sum() > 100
