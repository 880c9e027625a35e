"""Real training runs, for the benchmarks and the tests. Each `step()` is one optimizer step."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from wdcp.cli.demo.model import GPT, next_byte_loss, random_rows


@dataclass(frozen=True)
class Recipe:
    autocast: torch.dtype | None = None
    dtype: torch.dtype = torch.float32
    clip: bool = False
    fused: bool | None = None
    accumulate: int = 1
    freeze: bool = False


RECIPES = {
    "fp32": Recipe(),
    "fp32-clip": Recipe(clip=True, fused=True),
    "amp": Recipe(autocast=torch.bfloat16),
    "amp-clip": Recipe(autocast=torch.bfloat16, clip=True),
    "amp-clip-accumulate": Recipe(autocast=torch.bfloat16, clip=True, accumulate=4),
    "bf16": Recipe(dtype=torch.bfloat16),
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
        self, recipe: str, width: int = 256, layers: int = 4, batch: int = 4, seed: int = 0
    ) -> None:
        self.recipe, self.batch, self.context = RECIPES[recipe], batch, 64
        torch.manual_seed(seed)
        self.model = GPT(width, layers, self.context).to(self.recipe.dtype)
        if self.recipe.freeze:
            self.model.requires_grad_(False)
            self.model.head.requires_grad_(True)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            trained, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=self.recipe.fused
        )
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda t: min((t + 1) / 10, 0.55 + 0.45 * math.cos(t / 300))
        )
        self.state: dict[str, Any] = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
        }

    def step(self) -> float:
        recipe = self.recipe
        short = recipe.autocast or recipe.dtype != torch.float32
        self.optimizer.zero_grad()
        for _ in range(recipe.accumulate):
            rows = random_rows(self.batch, self.context)
            with WidenMatmul() if short else nullcontext():
                with torch.autocast("cpu", recipe.autocast, enabled=bool(recipe.autocast)):
                    logits = self.model(rows[:, :-1])
                loss = next_byte_loss(logits, rows)
                (loss / recipe.accumulate).backward()
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.25)
        self.optimizer.step()
        self.scheduler.step()
        return loss.item()
