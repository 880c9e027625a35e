"""DDP and tensor parallelism, which unlike FSDP2 run on the CPU with every torch that we allow."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import wdcp
from tests.helpers import assert_same
from tests.training.distributed.jobs import DTensor, gathered
from tests.training.distributed.launch import assert_passed, fork_ranks


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    assert isinstance(model[0].weight, DTensor)
    return model


def build(layout, seed):
    torch.manual_seed(seed)
    model = layout(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def train(url, state, steps):
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(steps):
            state["optimizer"].zero_grad()
            state["model"](torch.randn(4, 8)).square().sum().backward()
            state["optimizer"].step()
    return gathered(state)


def each_layout_resumes_and_loads_into_the_other(folder):
    layouts = (nn.parallel.DistributedDataParallel, tensor_parallel)
    for layout, other in (layouts, reversed(layouts)):
        url = folder / layout.__name__
        unbroken = train(folder / f"unbroken-{layout.__name__}", build(layout, seed=0), 5)
        train(url, build(layout, seed=0), 3)

        assert_same(train(url, build(layout, seed=1), 5), unbroken)
        assert_same(wdcp.load(url), unbroken)
        assert_same(gathered(wdcp.load(url, into=build(other, seed=2))), unbroken)


@pytest.mark.slow
def test_ddp_and_tensor_parallelism_resume_bit_for_bit(tmp_path):
    output, _ = fork_ranks(2, tmp_path, [each_layout_resumes_and_loads_into_the_other])
    assert_passed(2, tmp_path, each_layout_resumes_and_loads_into_the_other, output)
