"""Real training under DDP and FSDP2."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.workloads import Training

try:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor
except ImportError:  # Before torch 2.6, only the private modules have both.
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import DTensor


def parallel(kind, recipe="fp32-clip", width=32, seed=0):
    """A GPT with dropout, where each rank draws its own batches."""

    def wrap(model):
        if kind == "ddp":
            return torch.nn.parallel.DistributedDataParallel(model)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model

    run = Training(recipe, width=width, layers=1, batch=2, seed=seed, wrap=wrap)
    torch.manual_seed(100 * seed + dist.get_rank())
    return run


def copied(state, unshard=DTensor.to_local):
    """A copy of a live state, with each DTensor as this rank's shard or as `unshard` makes it."""

    def plain(value):
        if hasattr(value, "state_dict"):
            return plain(getattr(value, "module", value).state_dict())
        if isinstance(value, dict):
            return type(value)((key, plain(child)) for key, child in value.items())
        return (
            unshard(value).detach().clone() if isinstance(value, DTensor) else copy.deepcopy(value)
        )

    return plain(state)


def gathered(state):
    return copied(state, DTensor.full_tensor)
