"""The Trainer and Accelerate under FSDP."""

from dataclasses import dataclass, field
from functools import cache

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import wdcp
from tests.integrations.hugging_face import listing
from tests.integrations.sharded import (
    BEST_STEP,
    LOAD_BEST,
    AccelerateJob,
    Stack,
    TrainerJob,
)
from tests.training.distributed import launch


@cache
def allow_fsdp_on_a_cpu():
    """Accelerate would silently use DDP. Nothing undoes this, so call it only in a rank."""
    usual = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        usual(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            state.device = PartialState().device = torch.device("cpu")  # FSDP1 refuses "cpu:0".

    AcceleratorState.__init__ = with_fsdp


@dataclass
class Fsdp(Stack):
    version: int
    config: dict = field(default_factory=dict)
    fork_ranks = staticmethod(launch.fork_ranks)

    def training_arguments(self):
        allow_fsdp_on_a_cpu()
        # On a CPU, FSDP1 cannot synchronise modules, and the Trainer hangs on a full state dict.
        config = {"sync_module_states": False, "state_dict_type": "SHARDED_STATE_DICT"}
        return {"fsdp": True, "fsdp_config": {"version": self.version, **config, **self.config}}

    def accelerator_options(self):
        allow_fsdp_on_a_cpu()
        plugin = FullyShardedDataParallelPlugin(fsdp_version=self.version, **self.config)
        return {"cpu": True, "fsdp_plugin": plugin}

    def tensors(self, model, optimizer):
        if self.version == 2:
            # Only a DTensor has this method.
            weights = {name: one.full_tensor() for name, one in model.state_dict().items()}
        else:
            held = sum(one.numel() for one in model.parameters())
            with FullyShardedDataParallel.summon_full_params(model):
                weights = {name: one.detach().clone() for name, one in model.named_parameters()}
            assert held < 0.6 * sum(one.numel() for one in weights.values())
        plain = {
            name.replace("_checkpoint_wrapped_module.", ""): one for name, one in weights.items()
        }
        moments = tree_map_only(DTensor, DTensor.to_local, optimizer.state_dict())
        return {"weights": plain, "moments": moments}


@pytest.mark.parametrize("version", [1, 2])
def test_the_trainer_resumes_and_ends_with_its_best_weights(tmp_path, version):
    job = TrainerJob(Fsdp(version, {"activation_checkpointing": True}), tmp_path, **LOAD_BEST)
    ended = job.check_resume()
    assert ended["counters"][-1] == BEST_STEP
    job.check_export(ended["weights"], "--best")


def test_the_trainer_resumes_an_adapter(tmp_path):
    TrainerJob(Fsdp(2), tmp_path, lora=True).check_adapter()


@pytest.mark.parametrize("version", [1, 2])
def test_accelerate_resumes(tmp_path, version):
    # Under FSDP1, an optimizer that was made before `prepare` otherwise steps the old weights.
    config = {"use_orig_params": True} if version == 1 else {}
    job = AccelerateJob(Fsdp(version, config), tmp_path, width=384)
    job.check_resume()

    # The step is predicted, and the ranks store the weights and their moments once between them.
    weights = sum(one.nbytes for one in wdcp.load(job.url, only="model")["model"].values())
    last = listing(job.url)[-1]
    assert 3.2 * last["stored_bytes"] < last["state_bytes"] < 3.5 * weights
