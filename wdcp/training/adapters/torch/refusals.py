"""Refusing the ways of sharding a state that wdcp cannot put together again."""

from functools import lru_cache
from typing import Any

from torch import nn

from wdcp.format.tree import Path
from wdcp.training.adapters.base import unstorable
from wdcp.training.adapters.torch.distributed import is_running

# These shard their state without saying so in their `state_dict`, so it cannot be reassembled.
_UNSUPPORTED_PACKAGES = {"deepspeed": "DeepSpeed", "fairscale": "FairScale"}
_UNSUPPORTED_CLASSES = {
    "ZeroRedundancyOptimizer",
    "FullyShardedDataParallel",
    "DistributedOptimizer",
    "DistributedFusedAdam",
}


def check_supported(value: Any, path: Path) -> None:
    inside: Any = value.modules() if isinstance(value, nn.Module) and is_running() else [value]
    for one in inside:
        kind: type = type(one)
        partitioned = any(hasattr(p, "ds_id") for p in getattr(one, "_parameters", {}).values())
        if name := "DeepSpeed" if partitioned else _unsupported(kind):
            hint = "Use DDP, or FSDP2 (fully_shard), with an ordinary optimizer."
            raise unstorable(path, f"sharded by {name}, which wdcp cannot put together", hint)


@lru_cache(maxsize=1024)
def _unsupported(kind: type) -> str | None:
    for base in kind.__mro__:
        if base.__name__ in _UNSUPPORTED_CLASSES:
            return base.__name__
        if name := _UNSUPPORTED_PACKAGES.get(base.__module__.partition(".")[0]):
            return name
    return None
