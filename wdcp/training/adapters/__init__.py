"""One adapter for each array library."""

import sys

from wdcp.errors import UsageError
from wdcp.training.adapters.base import Adapter
from wdcp.training.adapters.numpy import NUMPY


def adapter(name: str) -> Adapter:
    if name == "numpy":
        return NUMPY
    try:
        from wdcp.training.adapters.torch import TORCH
    except ImportError as error:
        raise UsageError(
            f"This needs torch ({error}). Install wdcp with its `torch` extra."
        ) from error
    return TORCH


def active_adapters() -> dict[str, Adapter]:
    """A state can hold torch values only if its owner has imported torch."""
    return {name: adapter(name) for name in ("torch", "numpy") if sys.modules.get(name)}
