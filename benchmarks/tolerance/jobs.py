"""Training jobs with text held out."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, Protocol

import torch

from benchmarks.compare.jobs import FineTune
from benchmarks.workloads import Training
from wdcp.cli.demo.model import next_byte_loss

# The topics repeat one another, and a repeat must not be on both sides.
_PARAGRAPHS = list(dict.fromkeys("".join(topics[name] for name in sorted(topics)).split("\n\n")))
_HELD_OUT = "\n\n".join(_PARAGRAPHS[::10])
_TRAINED = "\n\n".join(one for at, one in enumerate(_PARAGRAPHS) if at % 10)


class Job(Protocol):
    state: dict[str, Any]
    # The steps between resumes.
    every: int

    def step(self) -> float: ...

    def held_out_loss(self) -> float: ...


class Scratch(Training):
    every = 50

    def __init__(self) -> None:
        super().__init__("fp32-clip", width=128, layers=2, batch=8)
        self.text = torch.tensor(list(_TRAINED.encode()))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        rows = _rows(torch.tensor(list(_HELD_OUT.encode())), self.context + 1)
        return next_byte_loss(self.model.eval()(rows[:, :-1]), rows).item()


class Tuned(FineTune):
    every = 4

    def __init__(self) -> None:
        super().__init__(lora=False, text=_TRAINED, batch=(2, 64), fused=True)

    @torch.no_grad()
    def held_out_loss(self) -> float:
        model, rows = self.state["model"].eval(), _rows(self.tokens(_HELD_OUT), 64)[::3]
        losses = [model(input_ids=some, labels=some).loss * len(some) for some in rows.split(8)]
        return float(sum(losses) / len(rows))


def _rows(tokens: torch.Tensor, length: int) -> torch.Tensor:
    return tokens[: len(tokens) // length * length].view(-1, length)


JOBS: dict[str, Callable[[], Job]] = {"scratch": Scratch, "distilgpt2": Tuned}
