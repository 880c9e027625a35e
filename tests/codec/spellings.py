"""Other ways in which people write the optimizers that wdcp predicts."""

from functools import partial
from types import SimpleNamespace

from torch import optim

from benchmarks.optimizers import ByHand, adam_by_hand, lion, own_adamw


def textbook_adam(k, p, g, m, v):
    (b1, b2), g = k.betas, g + k.weight_decay * p
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
    return p - k.lr * (m / (1 - b1**k.t)) / ((v / (1 - b2**k.t)).sqrt() + k.eps), m, v


def decay_last(k, p, g, m, v):
    b1, b2 = k.betas
    m, v = m.mul(b1).add(g, alpha=1 - b1), v.mul(b2).addcmul(g, g, value=1 - b2)
    p = p.addcdiv(m, v.sqrt() + k.eps, value=-k.lr * (1 - b2**k.t) ** 0.5 / (1 - b1**k.t))
    return p.add(p, alpha=-k.lr * k.weight_decay), m, v


def increments(k, p, g, m, v):
    b1, b2 = k.betas
    m, v = m + (g - m) * (1 - b1), v + (g * g - v) * (1 - b2)
    size = k.lr * (1 - b2**k.t) ** 0.5 / (1 - b1**k.t)
    return p - p * k.weight_decay * k.lr - m * size / (v.sqrt() + k.eps), m, v


def lerps(k, p, g, m, v):
    m, v = m.lerp(g, 1 - k.betas[0]), v.lerp(g.square(), 1 - k.betas[1])
    return p * (1 - k.lr * k.weight_decay) - k.lr * m * (v + k.eps).rsqrt(), m, v


def second_moment_first(k, p, g, v, m):
    p, m, v = own_adamw(k, p, g, m, v)
    return p, v, m


def layerwise(k, p, g, m, v):
    """As optax's masks do it: no setting shows that the weights are treated differently."""
    k.weight_decay *= p.shape[0] > p.shape[1]
    return own_adamw(k, p, g, m, v)


def sign_first(k, p, g, m):
    update = m.lerp(g, 1 - k.betas[0]).sign()
    return p - k.lr * (update + k.weight_decay * p), m.lerp(g, 1 - k.betas[1])


def velocity(k, p, g, m):
    m = m * k.momentum - k.lr * g
    return p + m, m


def _orthogonalised(update):
    x = update.bfloat16().float() / (update.norm() + 1e-7)
    for _ in range(3):
        x = 1.5 * x - 0.5 * x @ x.T @ x if len(x) < len(x.T) else 1.5 * x - 0.5 * x @ (x.T @ x)
    return x.bfloat16()


def muon_scaled_update(k, p, g, m):
    m = m.lerp(g, 1 - k.momentum)
    update = _orthogonalised(g.lerp(m, k.momentum)) * max(1, len(p) / len(p.T)) ** 0.5
    return p.mul(1 - k.lr * k.weight_decay).add(update, alpha=-k.lr), m


def muon_summed(k, p, g, m):
    m = m.mul(k.momentum).add(g)
    update = _orthogonalised(g.add(m, alpha=k.momentum))
    return p.mul(1 - k.lr * k.weight_decay).add(update, alpha=-k.lr * 0.2 * max(p.shape) ** 0.5), m


def muon_odd_scale(k, p, g, m):
    m = k.momentum * m + (1 - k.momentum) * g
    return p - k.lr * (len(p) / len(p.T)) ** 0.3 * _orthogonalised(m).float(), m


class Secretive(ByHand):
    """It has neither settings in its groups nor a count in its state, and its rate changes."""

    def __init__(self, weights, rule, keys, **settings):
        def told(k, *tensors):
            rate = {"lr": settings["lr"] * 0.99**self.count, "t": self.count}
            return rule(SimpleNamespace(**settings | rate), *tensors)

        super().__init__(weights, told, keys, lr=1.0)
        self.count = 0

    def step(self):
        self.count += 1
        super().step()
        for state in self.state.values():
            state["step"] = float("nan")


def secretive(factory):
    return partial(Secretive, **factory.keywords)


LION = {"keys": "m", "lr": 1e-4, "betas": (0.95, 0.98), "weight_decay": 0.5}
MUON = {"keys": "m", "lr": 0.01, "momentum": 0.95, "weight_decay": 0.05}
SPELLINGS = {
    "adam": {
        "textbook": adam_by_hand(textbook_adam, "m v", weight_decay=1e-4),
        "decay-last": adam_by_hand(decay_last, eps=1e-6),
        "increments": adam_by_hand(increments, eps=1e-7),
        "lerps": adam_by_hand(lerps, eps=1e-12, betas=(0.8, 0.95)),
        "second-moment-first": adam_by_hand(second_moment_first, "a b"),
        "no-hints": secretive(adam_by_hand(own_adamw, "mu nu", betas=(0.87, 0.985))),
        "no-hints-reordered": secretive(adam_by_hand(second_moment_first, "a b")),
        "layerwise": secretive(adam_by_hand(layerwise)),
        "gan": partial(optim.Adam, lr=2e-4, betas=(0.5, 0.999)),
        "maximize": partial(optim.Adam, lr=1e-4, maximize=True),
        "radam-decoupled": partial(optim.RAdam, weight_decay=0.1, decoupled_weight_decay=True),
        "nadam-l2": partial(optim.NAdam, weight_decay=1e-4, foreach=True),
    },
    "one-moment": {
        "lion-sign-first": partial(ByHand, rule=sign_first, **LION),
        "lion-no-hints": partial(Secretive, rule=lion, **LION),
        "velocity": partial(ByHand, rule=velocity, keys="v", lr=0.05, momentum=0.9),
        "velocity-no-hints": partial(Secretive, rule=velocity, keys="v", lr=0.05, momentum=0.95),
        "nesterov": partial(optim.SGD, lr=0.05, momentum=0.8, nesterov=True),
        "rmsprop-l2": partial(optim.RMSprop, lr=1e-3, weight_decay=1e-4),
        "rmsprop-momentum": partial(optim.RMSprop, lr=1e-4, momentum=0.9),
        "rmsprop-centered": partial(optim.RMSprop, lr=1e-3, centered=True),
        "rmsprop-both": partial(optim.RMSprop, lr=1e-4, centered=True, momentum=0.9),
    },
    "muon": {
        "scaled-update": partial(ByHand, rule=muon_scaled_update, **MUON),
        "summed": partial(ByHand, rule=muon_summed, **MUON),
        "odd-scale": partial(ByHand, rule=muon_odd_scale, **MUON),
    },
}
