"""Small DeepSpeed engines of every kind, and their state as DeepSpeed itself gives it."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.zero import jobs


class Awkward(nn.Module):
    """It has odd sizes, a scalar, tied and frozen weights, dropout, and a buffer for each rank."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(256, 7), nn.Linear(7, 256, bias=False)
        self.head.weight = self.tokens.weight
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.up, self.down = nn.Linear(7, 13), nn.Linear(13, 7)
        self.frozen = nn.Linear(13, 13).requires_grad_(False)
        self.register_buffer("mean", torch.rand(7))

    def forward(self, tokens):
        x = self.tokens(tokens)
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)).to(self.mean.dtype), 0.1)
        x = self.frozen(self.up(x - self.mean.to(x.dtype)).tanh())
        return self.head(self.down(nn.functional.dropout(x, 0.1, self.training))) * self.gain


@dataclass(frozen=True)
class Case:
    stage: int
    dtype: str = "bf16"
    fused: bool = False
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    # The script makes the optimizer and its scheduler, and builds the model under `zero.Init`.
    optimizer: type | None = None
    zero_init: bool = False

    def engine(self, seed=0, model=Awkward):
        import deepspeed

        # Under stage 3 there are several subgroups, and only the small parameters stay gathered.
        zero = {"sub_group_size": 60, "stage3_param_persistence_threshold": 20} | self.zero
        config = jobs.configuration(self.stage, self.dtype, fused=self.fused, **zero)
        # This scale soon overflows, and again whenever it has grown back.
        config["fp16"] |= {"initial_scale_power": 16, "loss_scale_window": 1, "hysteresis": 1}
        config |= self.config
        torch.manual_seed(seed)
        with deepspeed.zero.Init(config_dict_or_path=config) if self.zero_init else nullcontext():
            model = model()
        weights = dict(model.named_parameters())
        groups = [
            {"params": [one for name, one in weights.items() if name.endswith("weight")]},
            {"params": [one for name, one in weights.items() if not name.endswith("weight")]},
        ]
        groups[1]["weight_decay"] = 0.0
        given = {"model_parameters": groups}
        if self.optimizer:
            del config["optimizer"], config["scheduler"]
            config["zero_allow_untested_optimizer"] = True
            optimizer = self.optimizer(groups, lr=0.01)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=30)
            given = {"optimizer": optimizer, "lr_scheduler": scheduler}
        engine, *_ = deepspeed.initialize(model=model, config=config, **given)
        torch.manual_seed(100 * seed + dist.get_rank())
        return engine


def model_weights(engine):
    """The whole weights that the model computes with, and this rank's buffers."""
    import deepspeed

    with deepspeed.zero.GatheredParameters([*engine.module.parameters()]):
        return {name: one.clone() for name, one in engine.module.state_dict().items()}


def own_state(engine):
    """All that this rank holds, in DeepSpeed's own layout."""
    wrapper = engine.optimizer
    inner = getattr(wrapper, "optimizer", wrapper)
    scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", None)
    autocast_scaler = getattr(wrapper, "torch_autocast_gradscaler", None)
    counters = engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps
    state = {
        "model": model_weights(engine),
        "masters": [one.detach() for one in inner.state],
        "moments": [*inner.state.values()],
        "groups": [{**group, "params": None} for group in inner.param_groups],
        "scheduler": engine.lr_scheduler.state_dict(),
        # A constant scale counts its steps only for the log.
        "scaler": scaler and (scaler.cur_scale, engine.fp16_enabled() and scaler.cur_iter),
        "autocast": autocast_scaler and autocast_scaler.state_dict(),
        "counters": counters,
    }
    return copy.deepcopy(state)


def link_moments(engine):
    """Let `gathered_state` see all groups. In a new run, stages 1 and 2 link only the first."""
    if engine.zero_optimization_stage() < 3:
        engine.optimizer._relink_hp_params_optimizer_state()


def gathered_state(engine):
    """The masters and moments of a ZeRO engine, by name, as DeepSpeed gathers them."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    return {
        name: {
            "master": safe_get_full_fp32_param(weight).detach().clone(),
            "exp_avg": safe_get_full_optimizer_state(weight, "exp_avg").clone(),
            "exp_avg_sq": safe_get_full_optimizer_state(weight, "exp_avg_sq").clone(),
        }
        for name, weight in engine.module.named_parameters()
        if weight.requires_grad
    }
