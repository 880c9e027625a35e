"""Real training under DeepSpeed on CPU ranks, for the benchmark and the tests."""

import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.workloads import WidenMatmul
from wdcp.cli.demo.model import GPT, next_byte_loss, random_rows

CONTEXT = 64
# DeepSpeed allocates its buckets at once, and by default each takes a gigabyte or more.
_BUCKET = 1 << 20


def environment() -> dict[str, str]:
    """Return the variables that a process needs before it calls `prepare_cpu`."""
    # DeepSpeed compiles its optimizers with ninja, which pip puts beside Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "PATH": path}


def prepare_cpu() -> None:
    """Import DeepSpeed and set it up for any CPU."""
    import deepspeed

    # Without this, it probes for each of its C++ extensions and compiles one to replace gloo.
    deepspeed.ops.__compatible_ops__ = {}
    # It allows float16 only on a CPU with instructions for it, though torch needs none.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)


def configuration(
    stage: int, dtype: str = "bf16", *, fused: bool = False, **zero: Any
) -> dict[str, Any]:
    """Return a configuration with AdamW, clipping and a schedule. `fused` picks FusedAdam."""
    adam = {"lr": 6e-4, "betas": (0.9, 0.95), "weight_decay": 0.1, "torch_adam": not fused}
    schedule = {"total_num_steps": 1000, "warmup_num_steps": 10, "warmup_min_ratio": 0.1}
    buckets = {"reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.25,
        "bf16": {"enabled": dtype == "bf16"},
        "fp16": {"enabled": dtype == "fp16"},
        "optimizer": {"type": "AdamW", "params": adam},
        "scheduler": {"type": "WarmupCosineLR", "params": schedule},
        "zero_optimization": {"stage": stage, **buckets, **zero},
    }


def gpt_engine(config: dict[str, Any], width: int, layers: int) -> Any:
    """Return the engine of a GPT with dropout, for which each rank draws its own batches."""
    import deepspeed

    torch.manual_seed(0)
    engine, *_ = deepspeed.initialize(model=GPT(width, layers, CONTEXT), config=config)
    torch.manual_seed(dist.get_rank())
    return engine


def micro_step(engine: Any) -> float:
    rows = random_rows(engine.train_micro_batch_size_per_gpu(), CONTEXT)
    with WidenMatmul():
        loss = next_byte_loss(engine(rows[:, :-1]), rows)
        engine.backward(loss)
    engine.step()
    return loss.item()


def step(engine: Any) -> list[float]:
    """Take one optimizer step, and return the loss of each of its micro-batches."""
    return [micro_step(engine) for _ in range(engine.gradient_accumulation_steps())]
