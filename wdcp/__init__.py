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
    from wdcp.training.checkpointer import Checkpointer
    from wdcp.training.data.batches import Batches
    from wdcp.training.data.workers import protect_workers
    from wdcp.training.load import load, rollback
    from wdcp.training.restore.resume import Preview
    from wdcp.training.stats import Stats

__all__ = [
    "AccessError",
    "Batches",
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
    "Stats",
    "StorageError",
    "UnavailableError",
    "UnstorableError",
    "UsageError",
    "VersionError",
    "WdcpError",
    "load",
    "protect_workers",
    "rollback",
]

logging.getLogger("wdcp").addFilter(shorten_log_record)

# These bring in Numba, which `wdcp list` should not wait for.
_LAZY = {
    "Batches": "data.batches",
    "Checkpointer": "checkpointer",
    "Preview": "restore.resume",
    "Stats": "stats",
    "load": "load",
    "protect_workers": "data.workers",
    "rollback": "load",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'wdcp' has no attribute {name!r}")
    return getattr(import_module(f"wdcp.training.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
