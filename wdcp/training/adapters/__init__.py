"""One adapter for each array library."""

import sys

from wdcp.errors import UsageError
from wdcp.training.adapters.base import Adapter
from wdcp.training.adapters.numpy import NUMPY
from wdcp.training.distributed.coordinator import Coordinator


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


def find_team(group: object) -> Coordinator:
    """The ranks that save together, which are all of torch.distributed's unless `group` says."""
    if "torch" not in active_adapters() and group in (None, "local"):
        return Coordinator([0], 0, None)
    adapter("torch")
    from wdcp.training.adapters.torch import distributed

    return distributed.team(group)


def active_adapters() -> dict[str, Adapter]:
    """A state can hold torch values only if its owner has imported torch."""
    return {name: adapter(name) for name in ("torch", "numpy") if sys.modules.get(name)}
