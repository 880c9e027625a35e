"""Real training runs, for the benchmarks and the tests. Each `step()` is one optimizer step."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

from wdcp.cli.demo.model import GPT, TEXT, next_byte_loss, random_rows

Factory = Callable[..., torch.optim.Optimizer]
ADAMW: Factory = partial(torch.optim.AdamW, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1)
ADAM_L2: Factory = partial(torch.optim.Adam, lr=6e-4, weight_decay=1e-4)
NADAM: Factory = partial(torch.optim.NAdam, lr=6e-4)
SGD: Factory = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=1e-4)


@dataclass(frozen=True)
class Recipe:
    optimizer: Factory = ADAMW
    autocast: torch.dtype | None = None
    dtype: torch.dtype = torch.float32
    clip: bool = False
    accumulate: int = 1
    freeze: bool = False
    # Keep an exponential moving average of the weights.
    average: bool = False
    # Step float32 master weights, of which the model holds rounded copies.
    masters: bool = False


RECIPES = {
    "fp32": Recipe(),
    "fp32-clip": Recipe(partial(ADAMW, fused=True), clip=True),
    "amp": Recipe(autocast=torch.bfloat16),
    "amp-clip": Recipe(autocast=torch.bfloat16, clip=True),
    "amp-clip-accumulate": Recipe(autocast=torch.bfloat16, clip=True, accumulate=4),
    "fp16": Recipe(autocast=torch.float16, clip=True),
    "bf16": Recipe(dtype=torch.bfloat16),
    "adam-l2-amp": Recipe(ADAM_L2, autocast=torch.bfloat16, clip=True),
    "nadam-amp": Recipe(NADAM, autocast=torch.bfloat16, clip=True),
    "sgd": Recipe(SGD),
    "sgd-amp": Recipe(SGD, autocast=torch.bfloat16, clip=True),
    "ema": Recipe(average=True),
    "masters": Recipe(dtype=torch.bfloat16, masters=True, clip=True),
    "frozen": Recipe(freeze=True),
}


class WidenMatmul(TorchDispatchMode):
    """Short-float products summed in float32 and rounded once, as the hardware for them does.

    Without this, a CPU that lacks such hardware is too slow to train on.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if op in products and args[0].dtype in (torch.bfloat16, torch.float16):
            return op(*(one.float() for one in args), **(kwargs or {})).to(args[0].dtype)
        return op(*args, **(kwargs or {}))


class Training:
    """Batches and dropout draw on torch's global generator, so a resume must restore that."""

    def __init__(
        self,
        recipe: str | Recipe,
        width: int = 256,
        layers: int = 4,
        batch: int = 4,
        seed: int = 0,
        wrap: Callable[[GPT], torch.nn.Module] = lambda model: model,
    ) -> None:
        self.recipe = recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
        self.batch, self.context, self.text = batch, 64, TEXT
        torch.manual_seed(seed)
        model = GPT(width, layers, self.context).to(recipe.dtype)
        if recipe.freeze:
            model.requires_grad_(False)
            model.head.requires_grad_(True)
        self.model = wrap(model)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.stepped: list[Any] = (
            [weight.detach().float() for weight in self.trained] if recipe.masters else self.trained
        )
        self.optimizer = recipe.optimizer(self.stepped)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda t: min((t + 1) / 10, 0.55 + 0.45 * math.cos(t / 300))
        )
        self.scaler = torch.GradScaler("cpu", enabled=recipe.autocast is torch.float16)
        self.state: dict[str, Any] = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
        }
        if self.scaler.is_enabled():
            self.state["scaler"] = self.scaler
        if recipe.masters:
            self.state["masters"] = self.stepped
        if recipe.average:
            self.state["average"] = AveragedModel(
                self.model, multi_avg_fn=get_ema_multi_avg_fn(0.999)
            )

    def step(self) -> float:
        recipe = self.recipe
        short = recipe.autocast or recipe.dtype != torch.float32
        self.model.zero_grad()
        for _ in range(recipe.accumulate):
            rows = random_rows(self.batch, self.context, self.text)
            with WidenMatmul() if short else nullcontext():
                with torch.autocast("cpu", recipe.autocast, enabled=bool(recipe.autocast)):
                    logits = self.model(rows[:, :-1])
                loss = next_byte_loss(logits, rows)
                self.scaler.scale(loss / recipe.accumulate).backward()
        self._update()
        return loss.item()

    @torch.no_grad()
    def _update(self) -> None:
        copies = list(zip(self.trained, self.stepped, strict=True)) if self.recipe.masters else []
        for weight, master in copies:
            master.grad = None if weight.grad is None else weight.grad.float()
        if self.recipe.clip:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.stepped, 0.25)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        for weight, master in copies:
            weight.copy_(master)
        if self.recipe.average:
            self.state["average"].update_parameters(self.model)
