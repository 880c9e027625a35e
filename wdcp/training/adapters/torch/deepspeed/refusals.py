"""The features of DeepSpeed that keep state where wdcp does not look, or divide it otherwise."""

import re
import sys
from typing import Any

from wdcp.format.tree import Path
from wdcp.training.adapters.base import unstorable
from wdcp.training.adapters.torch.deepspeed.layouts import all_ranks, is_known

# The layouts are read from private attributes, which older versions lack.
_OLDEST_VERSION = "0.20.3"


def check_engine(engine: Any, path: Path) -> None:
    """Raise if an engine cannot be saved, either at all or at this moment."""
    if feature := unsupported_feature(engine):
        hint = "Change that, or use engine.save_checkpoint()."
        raise unstorable(path, f"a DeepSpeed engine with {feature}, which wdcp cannot save", hint)
    if getattr(engine.optimizer, "offloaded_states", None):
        what = "a DeepSpeed engine whose state offload_states() has moved"
        raise unstorable(path, what, "Call reload_states() first.")
    if _is_accumulating(engine):
        raise unstorable(
            path,
            "a DeepSpeed engine in the middle of gradient accumulation",
            "Gradients are not saved, so count optimizer steps and not micro-batches.",
        )


def _numbers(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)[:3])]


def unsupported_feature(engine: Any) -> str | None:
    if _numbers(sys.modules["deepspeed"].__version__) < _numbers(_OLDEST_VERSION):
        return f"a version before {_OLDEST_VERSION}"
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "a mixture of experts": engine.has_moe_layers,
        "a data-parallel group of only some ranks": engine.seq_dp_world_size < len(all_ranks()),
        "NVMe offload": any(one and one.device == "nvme" for one in offloads),
        "an offload ratio below 1": engine.zero_partial_offload() < 1,
        "ZeRO++ (hpZ or quantization)": (
            engine.zero_hpz_partition_size() > 1
            or engine.zero_quantized_weights()
            or engine.zero_quantized_nontrainable_weights()
            or engine.zero_quantized_gradients()
        ),
        "DeepSpeed's Muon": type(engine.basic_optimizer).__name__ == "MuonWithAuxAdam",
        "DeepCompile": engine.is_deepcompile_enabled(),
        "the hybrid engine": type(engine).__name__ == "DeepSpeedHybridEngine",
        "sharded base weights of LoRA": engine.optimized_linear_base_weight_sharding,
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random-LTD": engine.random_ltd_enabled(),
        f"a {type(engine.optimizer).__name__}": not is_known(engine),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _is_accumulating(engine: Any) -> bool:
    if not engine.managed_gradient_accumulation():
        return bool(engine._unmanaged_backward_count)
    # A script that marks the boundaries itself, as Accelerate does, leaves `micro_steps` behind.
    if engine._is_gradient_accumulation_boundary is not None:
        return not engine._is_gradient_accumulation_boundary
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())
