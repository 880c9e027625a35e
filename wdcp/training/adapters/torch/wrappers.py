"""Seeing through the wrappers that DDP, `torch.compile` and Accelerate add."""

from typing import Any

from torch import nn

from wdcp.training.adapters.base import is_instance


def wrapped_child(module: object) -> str | None:
    """Return the attribute in which a wrapper holds its module, or None if it is no wrapper."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return (
        "_orig_mod" if is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule") else None
    )


def unwrap_module(module: Any) -> Any:
    while child := wrapped_child(module):
        module = getattr(module, child)
    return module


def unwrap_accelerated(value: Any) -> Any:
    """Return the optimizer or scheduler within Accelerate's wrappers, or else the value itself."""
    if is_instance(value, "accelerate.optimizer", "AcceleratedOptimizer"):
        return unwrap_accelerated(value.optimizer)
    if is_instance(value, "accelerate.scheduler", "AcceleratedScheduler"):
        return unwrap_accelerated(value.scheduler)
    return value
