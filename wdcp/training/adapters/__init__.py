"""The registry of array libraries. To support another, add a package here with an `ADAPTER`."""

import sys
from collections.abc import Hashable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from wdcp.errors import UsageError
from wdcp.format.tree import Path
from wdcp.training.adapters.base import Adapter, TreeAdapter
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.distributed.rendezvous import Rendezvous

# Each is the name of a library, of its package here, and the prefix of its tags in a tree.
LIBRARIES = ("torch", "jax", "numpy")


@cache
def adapter(library: str) -> Adapter:
    """Return a library's adapter, importing the library if need be."""
    try:
        found: Adapter = import_module(f"{__name__}.{library}").ADAPTER
    except ImportError as error:
        raise UsageError(
            f"This needs {library} ({error}). Install wdcp with its `{library}` extra."
        ) from error
    return found


def active_adapters() -> dict[str, Adapter]:
    """Return the adapters of the libraries that are imported. No other can be in a state."""
    return {library: adapter(library) for library in LIBRARIES if sys.modules.get(library)}


def tree_adapters() -> list[TreeAdapter]:
    return [each.trees for each in active_adapters().values() if each.trees]


def immutable_arrays(value: Any) -> Iterator[tuple[Path, Any]]:
    """Yield the arrays within a value that a step replaces, each with its path there."""
    return (found for trees in tree_adapters() for found in trees.arrays_in(value))


def contents_of(value: Any) -> Any:
    """Return what a library's container holds, as it is saved, or else the value itself."""
    for trees in tree_adapters():
        value = trees.contents(value)
    return value


def find_coordinator(group: object, timeout: float) -> Coordinator:
    """Return the coordinator of the ranks in `group`, which by default are all of the job's."""
    if isinstance(group, Rendezvous):
        return group.coordinator(timeout)
    for ranks in filter(None, (each.ranks for each in active_adapters().values())):
        if coordinator := ranks.coordinator(group):
            return coordinator
    if group not in (None, "local"):
        raise UsageError(
            'group must be "local" or (rank, size, address), unless torch.distributed has been '
            "started."
        )
    return Coordinator()


def memory_of(tensor: Any) -> Hashable:
    """Return a key that is equal for tied tensors."""
    identities = (adapter.tensors.identity(tensor) for adapter in active_adapters().values())
    return next(filter(None, identities), id(tensor))
