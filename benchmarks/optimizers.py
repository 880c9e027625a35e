"""Delta sizes for the optimizers that jobs use: `python -m benchmarks.optimizers [NAME ...]`.

The `cuda-*` entries round on the CPU as torch's CUDA kernels do, going by their source.
`benchmarks.gpu_check` measures the real kernels.
"""

import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, optim

import wdcp
from benchmarks.workloads import RECIPES, Factory, Training

# Takes the settings and the step `t`, a weight, its gradient and its state. Returns the new weight
# and state.
Rule = Callable[..., tuple[Tensor, ...]]
COLUMNS = {"float32": "fp32", "autocast": "amp-clip", "bfloat16": "bf16"}


class ByHand(optim.Optimizer):
    """An optimizer as people write it for themselves, with an int for the step."""

    def __init__(self, weights: Iterable[Tensor], rule: Rule, keys: str, **settings: Any) -> None:
        super().__init__(weights, settings)
        self.rule, self.keys = rule, keys.split()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update({key: torch.zeros_like(weight) for key in self.keys}, step=0)
                state["step"] += 1
                held = [state[key] for key in self.keys]
                settings = SimpleNamespace(**group, t=state["step"])
                new = self.rule(settings, weight, weight.grad, *held)
                for tensor, value in zip((weight, *held), new, strict=True):
                    tensor.copy_(value)


def f32(number: float | Tensor) -> Tensor:
    return torch.as_tensor(number, dtype=torch.float32)


def fma(a: float | Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Round `a * b + c` once, to float32 and then to the dtype of `c`, as a CUDA kernel does."""
    return (f32(a).double() * b.double() + c.double()).float().to(c.dtype)


def _root(v: Tensor) -> Tensor:
    """Torch's square root on a CPU is not always correctly rounded."""
    return v.double().sqrt().to(v.dtype)


def _foreach_moments(k: Any, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    (beta1, beta2), g = k.betas, g.float()
    return fma(1 - beta1, g - m, m), fma(1 - beta2, g * g, v * beta2)


def _plus(a: Tensor, number: float) -> Tensor:
    return (a.float() + number).to(a.dtype)


def adam_foreach(k: Any, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    m, v = _foreach_moments(k, g, m, v)
    bias1, bias2 = (1 - beta**k.t for beta in k.betas)
    ratio = m.float() / _plus(_root(v) / bias2**0.5, k.eps)
    return fma(-k.lr / bias1, ratio, p * (1 - k.lr * k.weight_decay)), m, v


def adam_capturable(k: Any, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    m, v = _foreach_moments(k, g, m, v)
    bias1, bias2 = (1 - f32(f32(beta).double() ** k.t) for beta in k.betas)
    denominator = _plus(_root(v) / _root(bias2).item(), k.eps) / (1 / (-bias1 / k.lr)).item()
    return p * (1 - k.lr * k.weight_decay) + m.float() / denominator, m, v


def adam_fused(k: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """As in torch 2.13, with float32 constants. The Transformers Trainer picks this kernel."""
    (p, g, m, v), (beta1, beta2), lr = map(f32, tensors), map(f32, k.betas), f32(k.lr)
    m, v = fma(beta1, m, fma(-beta1, g, g)), fma(beta2, v, fma(-beta2, g * g, g * g))
    bias1, bias2 = (1 - f32(beta.double() ** k.t) for beta in (beta1, beta2))
    update = lr / bias1 * m / (_root(v) / _root(bias2) + k.eps)
    return fma(-lr * k.weight_decay, p, p) - update, m, v


def adam_fused_double(k: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """As in torch 2.4, with float64 constants."""
    (p, g, m, v), (beta1, beta2) = (one.double() for one in tensors), k.betas
    m, v = f32(beta1 * m + (1 - beta1) * g), f32(beta2 * v + (1 - beta2) * g * g)
    denominator = f32((_root(v) / (1 - beta2**k.t) ** 0.5).double() + k.eps)
    size = k.lr / f32(1 - beta1**k.t).item()
    return f32(p - k.lr * k.weight_decay * p) - size * m / denominator, m, v


def sgd_foreach(k: Any, p: Tensor, g: Tensor, m: Tensor) -> tuple[Tensor, ...]:
    m = m * k.momentum + fma(k.weight_decay, p, g)
    return fma(-k.lr, m, p), m


def sgd_fused(k: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    p, g, m = map(f32, tensors)
    m = fma(k.momentum, m, fma(k.weight_decay, p, g))
    return fma(-k.lr, m, p), m


def sgd_fused_double(k: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    p, g, m = (one.double() for one in tensors)
    m = k.momentum * m + f32(g + k.weight_decay * p)
    return p - k.lr * f32(m).double(), m


def own_adamw(k: Any, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    beta1, beta2 = k.betas
    m, v = m.mul(beta1).add(g, alpha=1 - beta1), v.mul(beta2).addcmul(g, g, value=1 - beta2)
    update = (m / (1 - beta1**k.t)) / ((v / (1 - beta2**k.t)).sqrt() + k.eps)
    return p.sub(update + k.weight_decay * p, alpha=k.lr), m, v


def lion(k: Any, p: Tensor, g: Tensor, m: Tensor) -> tuple[Tensor, ...]:
    beta1, beta2 = k.betas
    p = p.mul(1 - k.lr * k.weight_decay).sub((beta1 * m + (1 - beta1) * g).sign(), alpha=k.lr)
    return p, m.mul(beta2).add(g, alpha=1 - beta2)


def adam_by_hand(rule: Rule, keys: str = "exp_avg exp_avg_sq", **settings: Any) -> Factory:
    usual: dict[str, Any] = {"lr": 6e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    return partial(ByHand, rule=rule, keys=keys, **usual | settings)


def sgd_by_hand(rule: Rule) -> Factory:
    return partial(ByHand, rule=rule, keys="buffer", lr=0.05, momentum=0.9, weight_decay=1e-4)


OPTIMIZERS: dict[str, Factory] = {
    "adamw": partial(optim.AdamW, lr=6e-4, weight_decay=0.1),
    "cuda-foreach": adam_by_hand(adam_foreach),
    "cuda-capturable": adam_by_hand(adam_capturable),
    "cuda-fused": adam_by_hand(adam_fused),
    "cuda-fused-double": adam_by_hand(adam_fused_double),
    "own-adamw": adam_by_hand(own_adamw, betas=(0.9, 0.95)),
    "amsgrad": partial(optim.AdamW, lr=6e-4, amsgrad=True),
    "radam": partial(optim.RAdam, lr=6e-4),
    "nadam": partial(optim.NAdam, lr=6e-4),
    "sgd": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=1e-4),
    "cuda-sgd-foreach": sgd_by_hand(sgd_foreach),
    "cuda-sgd-fused": sgd_by_hand(sgd_fused),
    "cuda-sgd-fused-double": sgd_by_hand(sgd_fused_double),
    "rmsprop": partial(optim.RMSprop, lr=6e-4),
    "adagrad": partial(optim.Adagrad, lr=6e-3),
    "lion": partial(ByHand, rule=lion, keys="m", lr=1e-4, betas=(0.9, 0.99), weight_decay=0.1),
    "muon": lambda weights: optim.Muon(weights, lr=0.02),
    "adadelta": optim.Adadelta,
}


def training(make: Factory, recipe: str, width: int = 256) -> Training:
    """Return a GPT of one layer, of which only the block's matrices are trained and saved."""

    def matrices_only(model: Any) -> Any:
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.startswith("blocks") and weight.ndim == 2)
        return model

    run = Training(replace(RECIPES[recipe], optimizer=make), width, layers=1, wrap=matrices_only)
    run.state["model"] = torch.nn.ParameterList(run.trained)
    return run


def ratio(run: Training, url: Any, warm_up: int = 30, every: int = 1, **options: Any) -> float:
    """Train, save seven times, and return the state's bytes over those of the last four deltas."""
    for _ in range(warm_up):
        run.step()
    stored = []
    with wdcp.Checkpointer(url, run.state, **options) as checkpoints:
        for number in range(1, 8):
            for _ in range(every):
                run.step()
            checkpoints.save(warm_up + every * number).result()
            stored.append(checkpoints.stats.stored_bytes)
        return 4 * checkpoints.stats.state_bytes / (stored[-1] - stored[2])


def main(names: Iterable[str]) -> None:
    print("| Optimizer |", " | ".join(COLUMNS), "|")
    for name in names:
        cells = []
        for recipe in COLUMNS.values():
            with tempfile.TemporaryDirectory() as folder:
                cells.append(f"{ratio(training(OPTIMIZERS[name], recipe), folder):.2f}")
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or OPTIMIZERS)
