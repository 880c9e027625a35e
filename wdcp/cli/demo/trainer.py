"""The demo's training script. It takes `STEPS [URL]`, and prints a JSON line for each step."""

import hashlib
import io
import json
import sys
from contextlib import ExitStack
from typing import Any

import torch

from wdcp.cli.demo.model import GPT, next_byte_loss, random_rows
from wdcp.training.checkpointer import Checkpointer

_CONTEXT = 64


def train(total: int, url: str | None = None) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = GPT(width=192, layers=3, context=_CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with ExitStack() as stack:
        steps = stack.enter_context(Checkpointer(url, state)).steps(total) if url else range(total)
        for step in steps:
            rows = random_rows(8, _CONTEXT)
            loss = next_byte_loss(model(rows[:, :-1]), rows)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            print(json.dumps({"step": step + 1, "loss": loss.item()}), flush=True)

    digest = hashlib.sha256(repr(sorted(scheduler.state_dict().items())).encode())
    for weight in model.parameters():
        for tensor in (weight, *(value for _, value in sorted(optimizer.state[weight].items()))):
            digest.update(tensor.detach().numpy().tobytes())
    torch.save({name: obj.state_dict() for name, obj in state.items()}, full := io.BytesIO())
    print(json.dumps({"digest": digest.hexdigest(), "full_bytes": full.tell()}), flush=True)


if __name__ == "__main__":
    train(int(sys.argv[1]), *sys.argv[2:3])
