"""Windowed incremental checkpointing: save every training step, and resume bit for bit.

The names in `__all__` are the public interface. Every submodule but `integrations` is private.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from wdcp.errors import (
    AccessError,
    ConflictError,
    DamagedError,
    ExpiredError,
    LimitError,
    MismatchError,
    MissingStepError,
    NotARunError,
    OutOfMemoryError,
    StorageError,
    UnavailableError,
    UnstorableError,
    UsageError,
    VersionError,
    WdcpError,
)
from wdcp.messages import shorten_log_record

if TYPE_CHECKING:
    from wdcp.history.info import CheckpointInfo
    from wdcp.training.checkpointer import Checkpointer
    from wdcp.training.copy import copy
    from wdcp.training.data.batches import Batches
    from wdcp.training.data.workers import protect_workers
    from wdcp.training.distributed.declarations import Replicated, Sharded
    from wdcp.training.follow import follow
    from wdcp.training.load import load
    from wdcp.training.restore.resume import Preview
    from wdcp.training.runs import checkpoints, pin, rollback, unpin
    from wdcp.training.stats import Stats

__all__ = [
    "AccessError",
    "Batches",
    "CheckpointInfo",
    "Checkpointer",
    "ConflictError",
    "DamagedError",
    "ExpiredError",
    "LimitError",
    "MismatchError",
    "MissingStepError",
    "NotARunError",
    "OutOfMemoryError",
    "Preview",
    "Replicated",
    "Sharded",
    "Stats",
    "StorageError",
    "UnavailableError",
    "UnstorableError",
    "UsageError",
    "VersionError",
    "WdcpError",
    "checkpoints",
    "copy",
    "follow",
    "load",
    "pin",
    "protect_workers",
    "rollback",
    "unpin",
]

logging.getLogger("wdcp").addFilter(shorten_log_record)

# Each name's module is imported on first use. Most bring in Numba, which `wdcp list` does not need.
_LAZY = {
    "Batches": "training.data.batches",
    "CheckpointInfo": "history.info",
    "Checkpointer": "training.checkpointer",
    "Preview": "training.restore.resume",
    "Replicated": "training.distributed.declarations",
    "Sharded": "training.distributed.declarations",
    "Stats": "training.stats",
    "checkpoints": "training.runs",
    "copy": "training.copy",
    "follow": "training.follow",
    "load": "training.load",
    "pin": "training.runs",
    "protect_workers": "training.data.workers",
    "rollback": "training.runs",
    "unpin": "training.runs",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'wdcp' has no attribute {name!r}")
    return getattr(import_module(f"wdcp.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
