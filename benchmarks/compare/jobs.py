"""The training jobs that are compared."""

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any, Protocol

import torch

from benchmarks.workloads import Training

_MODEL = "distilbert/distilgpt2"
_TEXT = "".join(topics[name] for name in sorted(topics))


class Job(Protocol):
    state: dict[str, Any]

    def step(self) -> float: ...


class FineTune:
    """distilgpt2 in float32, by default on the Python documentation in batches of 4 by 128."""

    def __init__(
        self,
        *,
        lora: bool,
        text: str = _TEXT,
        batch: tuple[int, int] = (4, 128),
        fused: bool | None = None,
    ) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(0)
        self._tokenizer, self._batch = AutoTokenizer.from_pretrained(_MODEL), batch
        self._tokens = self.tokens(text)
        model: Any = AutoModelForCausalLM.from_pretrained(_MODEL)
        if lora:
            model = get_peft_model(
                model, LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True)
            )
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=3e-4 if lora else 5e-5, fused=fused)
        self.state: dict[str, Any] = {"model": model.train(), "optimizer": optimizer}

    def tokens(self, text: str) -> torch.Tensor:
        return torch.tensor(self._tokenizer(text, verbose=False).input_ids)

    def step(self) -> float:
        count, length = self._batch
        starts = torch.randint(len(self._tokens) - length, (count, 1))
        rows = self._tokens[starts + torch.arange(length)]
        self.state["optimizer"].zero_grad()
        loss = self.state["model"](input_ids=rows, labels=rows).loss
        loss.backward()
        self.state["optimizer"].step()
        return float(loss.item())


JOBS: dict[str, Callable[[], Job]] = {
    "gpt-tenth": partial(Training, "amp-clip", width=156, layers=4, batch=8),
    "gpt": partial(Training, "amp-clip", width=512, layers=4, batch=8),
    "distilgpt2": partial(FineTune, lora=False),
    "distilgpt2-lora": partial(FineTune, lora=True),
}
