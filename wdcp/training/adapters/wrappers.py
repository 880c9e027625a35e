"""Seeing through the wrappers that DDP, `torch.compile` and Accelerate add."""

from collections.abc import Iterator
from typing import Any

from wdcp.training.adapters.base import is_instance

# The module and name of each wrapper's class, and the attribute that holds what it wraps.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
    ("wdcp.training.distributed.declarations", "Replicated", "value"),
    ("wdcp.training.distributed.declarations", "Sharded", "local"),
)
_KEY_SEGMENTS = {"module", "_orig_mod"}


def unwrap(value: Any) -> Any:
    """Return the module, optimizer or scheduler within any wrappers, or else the value itself."""
    while attribute := _wrapped_attribute(value):
        value = getattr(value, attribute)
    return value


def plain_key(key: str, root: Any = None) -> str:
    """Return a `state_dict` key without the segments that wrappers have added.

    Give the module that the key came from, if there is one. A submodule that merely has such a
    name then keeps it.
    """
    if _KEY_SEGMENTS.isdisjoint(segments := key.split(".")):
        return key
    kept, module = [], root
    for segment in segments:
        if segment not in (_KEY_SEGMENTS if root is None else [_wrapped_attribute(module)]):
            kept.append(segment)
        module = _child(module, segment)
    return ".".join(kept)


def named_weights(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield a module's parameters by the keys that they are saved under. A tied one has several."""
    for key, weight in module.named_parameters(remove_duplicate=False):
        # Activation checkpointing adds this to a parameter's name, but not to its saved key.
        yield plain_key(key, module).replace("_checkpoint_wrapped_module.", ""), weight


def wrapped_key(key: str, root: Any) -> str:
    """Undo `plain_key`: return a key with the segments that the wrappers within a module add."""
    segments, module = [], root
    for segment in key.split("."):
        while attribute := _wrapped_attribute(module):
            segments.append(attribute)
            module = getattr(module, attribute)
        segments.append(segment)
        module = _child(module, segment)
    return ".".join(segments)


def _child(module: Any, name: str) -> Any:
    children = getattr(module, "_modules", {})
    return children[name] if name in children else None  # noqa: SIM401 (TorchScript's has no `get`.)


def _wrapped_attribute(value: object) -> str | None:
    return next(
        (held for module, name, held in _WRAPPERS if is_instance(value, module, name)), None
    )
