"""DDP under Ray Train: `python ray_train.py URL`, where every worker can reach the URL.

Ray retries a failed run by calling `train` again from the top, and `steps` then resumes.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import ray.train
import ray.train.torch
import torch

import wdcp

Config = dict[str, Any]


def train(config: Config) -> None:
    torch.manual_seed(ray.train.get_context().get_world_rank())
    model = ray.train.torch.prepare_model(
        torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 1))
    )
    optimizer = torch.optim.AdamW(model.parameters())

    with wdcp.Checkpointer(config["url"], {"model": model, "optimizer": optimizer}) as checkpoints:
        for step in checkpoints.steps(config["steps"]):
            inputs = torch.randn(32, 64, device=ray.train.torch.get_device())
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (step + 1) % 10 == 0:
                ray.train.report({"step": step + 1, "loss": loss.item()})


def fit(
    url: str,
    steps: int = 200,
    storage_path: str | None = None,
    loop: Callable[[Config], None] = train,
) -> None:
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config={"url": url, "steps": steps},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        # Unless told to, Ray does not retry.
        run_config=ray.train.RunConfig(
            storage_path=storage_path, failure_config=ray.train.FailureConfig(max_failures=3)
        ),
    ).fit()


if __name__ == "__main__":
    given = sys.argv[1] if len(sys.argv) > 1 else "runs/ray"
    # Workers do not start in this folder.
    fit(given if "://" in given else os.path.abspath(given))
