"""Public helpers for integrating a framework that owns the training loop.

`docs/integrating.md` shows how to use them.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from wdcp.training.adapters.numpy.updates import ArrayOptimizer
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.checkpointer import Checkpointer
from wdcp.training.data.random_state import RandomState
from wdcp.training.data.workers import protected_context
from wdcp.training.options import numeric_metrics

__all__ = [
    "ArrayOptimizer",
    "RandomState",
    "numeric_metrics",
    "protected_context",
    "split_options",
    "unwrap",
]

_LOOP_OPTIONS = inspect.signature(Checkpointer.start_loop).parameters.keys() - {"self", "total"}


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a user's options into those for `Checkpointer` and those for `start_loop`."""
    loop = {name: value for name, value in options.items() if name in _LOOP_OPTIONS}
    return {name: value for name, value in options.items() if name not in loop}, loop
