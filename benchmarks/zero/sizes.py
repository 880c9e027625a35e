"""What a run of a DeepSpeed engine has stored, and what one process would have."""

from pathlib import Path

import torch
import torch.distributed as dist

import wdcp
from benchmarks.zero import jobs


def save_steps(url: Path, stage: int, *, fused: bool, width: int) -> None:
    """Train a two-layer GPT in bfloat16, and save its steps 4 to 8."""
    engine = jobs.gpt_engine(jobs.configuration(stage, fused=fused), width, layers=2)
    for _ in range(3):
        jobs.step(engine)
    with wdcp.Checkpointer(url, {"engine": engine}) as checkpoints:
        for step in range(4, 9):
            jobs.step(engine)
            checkpoints.save(step)


def delta_ratio(url: Path) -> float:
    """Return the size of the float32 masters and moments over that of an average delta."""
    deltas = [one for one in wdcp.checkpoints(url) if one.replay]
    return sum(one.state_bytes for one in deltas) / sum(one.stored_bytes for one in deltas)


def against_one_process(url: Path, scratch: Path) -> float:
    """Return a run's bytes over those of the same steps, saved from a plain model and AdamW."""
    saved, first = wdcp.checkpoints(url), wdcp.load(url)["engine"]
    model = torch.nn.ParameterList(first["model"].values())
    optimizer = torch.optim.AdamW(model.parameters())
    state, group = (
        {"model": model, "optimizer": optimizer},
        "local" if dist.is_initialized() else None,
    )
    with wdcp.Checkpointer(scratch, state, window=len(saved), group=group) as checkpoints:
        for step in (one.step for one in saved):
            engine = wdcp.load(url, step)["engine"]
            for weight, value in zip(model, engine["model"].values(), strict=True):
                weight.data.copy_(value)
            optimizer.load_state_dict(engine["optimizer"])
            checkpoints.save(step)
    alone = wdcp.checkpoints(scratch)
    return sum(one.stored_bytes for one in saved) / sum(one.stored_bytes for one in alone)
