"""The strategies that shard a model, on two ranks."""

import warnings

import pytest
import torch
from lightning.pytorch import Callback, strategies
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, parallel
from torch.utils._pytree import tree_map_only

import wdcp
from tests.helpers import assert_same, no_warnings, steps
from tests.integrations.hugging_face import die_once_saved
from tests.integrations.lightning.jobs import BATCHES, STEPS, Fault, Net, fit
from tests.training.distributed.launch import assert_passed, fork_ranks

KILLED_AT = 4


class Fsdp2(Net):
    @staticmethod
    def strategy():
        return strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)

    def configure_model(self):
        # After a validation, the head is left with its whole weights.
        mesh = self.device_mesh["data_parallel"]
        fully_shard(self.body, mesh=mesh, reshard_after_forward=True)
        fully_shard(self.head, mesh=mesh, reshard_after_forward=False)

    def on_train_end(self):
        assert self.state_dict()["head.weight"].to_local().numel() == 16 * 8 // 2


class TensorParallel(Fsdp2):
    @staticmethod
    def strategy():
        return strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)

    def configure_model(self):
        plan = {"body.3": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
        parallel.parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


class FsdpOnCpu(strategies.FSDPStrategy):
    """Lightning refuses the class itself on a CPU, and would give FSDP no device."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class Fsdp1(Net):
    @staticmethod
    def strategy():
        return FsdpOnCpu(auto_wrap_policy={torch.nn.Linear})

    def on_train_end(self):
        assert self.head.weight.numel() < 16 * 8


class Kill(Callback):
    """Kills each rank within an epoch, once the step that it has finished is durable."""

    def __init__(self, url):
        self.url = url

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == KILLED_AT:
            die_once_saved(self.url, KILLED_AT)


def run(kind, url, fault):
    warnings.simplefilter("ignore")
    result = fit(url, fault, kind=kind, strategy=kind.strategy(), limit_train_batches=BATCHES)
    return tree_map_only(DTensor, DTensor.to_local, result)


def killed(folder, kind):
    run(kind, url := folder.with_name("run"), Kill(url))


@no_warnings()
def resumed(folder, kind):
    result = run(kind, folder.with_name("run"), counter := Fault())
    assert counter.batches == 2 * BATCHES - 3
    assert_same(result, run(kind, None, Fault()))


@pytest.mark.parametrize("kind", [Fsdp2, TensorParallel, Fsdp1])
def test_a_killed_run_ends_as_one_without_wdcp(tmp_path, folder, kind):
    output, status = fork_ranks(2, tmp_path, [killed], kind=kind)
    assert status
    assert not list(tmp_path.glob("killed.*")), output  # Nothing was raised.
    assert steps(folder)[-1] == KILLED_AT

    output, _ = fork_ranks(2, tmp_path, [resumed], kind=kind)
    assert_passed(2, tmp_path, resumed, output)
    assert steps(folder)[-1] == STEPS
    Net("step", 8).load_state_dict(wdcp.load(folder, only="model")["model"])
