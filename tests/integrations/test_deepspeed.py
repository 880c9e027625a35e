"""The Trainer and Accelerate under DeepSpeed."""

from dataclasses import dataclass, field

import pytest
import torch
from accelerate import DeepSpeedPlugin, PartialState

import wdcp
from tests.integrations.hugging_face import listing
from tests.integrations.sharded import (
    BEST_STEP,
    LOAD_BEST,
    AccelerateJob,
    Stack,
    TrainerJob,
)
from tests.training.distributed import deepspeed_ranks

# With these in its configuration, the engine makes and steps the optimizer and the scheduler.
ENGINES_OWN = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20, "warmup_max_lr": "auto"}},
}


@dataclass
class Zero(Stack):
    stage: int
    extra: dict = field(default_factory=dict)
    fork_ranks = staticmethod(deepspeed_ranks.fork_ranks)

    def config(self):
        sizes = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
        zero = dict.fromkeys(sizes, 1 << 18) | {"stage3_param_persistence_threshold": 20}
        automatic = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping")
        return {
            **dict.fromkeys((*automatic, "gradient_accumulation_steps"), "auto"),
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": self.stage, **zero},
            **self.extra,
        }

    def training_arguments(self):
        return {"deepspeed": self.config(), "bf16": True}

    def accelerator_options(self):
        PartialState(cpu=True)  # Without a GPU, Accelerate would otherwise see only one process.
        return {"deepspeed_plugin": DeepSpeedPlugin(self.config())}

    def tensors(self, engine, _):
        from deepspeed.utils import safe_get_full_fp32_param

        assert engine.zero_optimization_stage() == self.stage
        trained = {name: one for name, one in engine.module.named_parameters() if one.requires_grad}
        weights = {name: safe_get_full_fp32_param(one) for name, one in trained.items()}
        moments = list(engine.optimizer.optimizer.state.values())
        held = sum(one["exp_avg"].numel() for one in moments)
        assert 0 < held < 0.6 * sum(one.numel() for one in weights.values())
        counters = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
        engines = [getattr(engine, name) for name in counters]
        return {"weights": weights, "moments": moments, "engine": engines}


@pytest.mark.parametrize("stack", [Zero(1), Zero(2, ENGINES_OWN)], ids=["1", "2"])
def test_the_trainer_resumes(tmp_path, stack):
    job = TrainerJob(stack, tmp_path, warmup_steps=20)
    job.check_export(job.check_resume()["weights"])
    scheduler = set() if stack.extra else {"scheduler"}
    assert wdcp.load(job.url).keys() == {"engine", "trainer", "log", "data"} | scheduler


def test_the_trainer_resumes_and_ends_with_its_best_weights(tmp_path):
    job = TrainerJob(Zero(3), tmp_path, **LOAD_BEST)
    ended = job.check_resume()
    assert ended["counters"][-1] == BEST_STEP
    job.check_export(ended["weights"], "--best")
    # Loading the best weights has set the engine back too, but only after the last save.
    last = wdcp.load(job.url)["engine"]["model"]["transformer.wte.weight"]
    assert not torch.equal(last, ended["weights"]["transformer.wte.weight"])


def test_the_trainer_resumes_an_adapter(tmp_path):
    TrainerJob(Zero(3), tmp_path, lora=True).check_adapter()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_accelerate_resumes(tmp_path, stage):
    job = AccelerateJob(Zero(stage), tmp_path, width=128)
    job.check_resume()
    own = {"engine", "scheduler", "registered", "accelerator"}
    assert wdcp.load(job.url).keys() == own | {"batches"}
    last = listing(job.url)[-1]
    assert 3.2 * last["stored_bytes"] < last["state_bytes"]
