"""The training stacks that shard a state without saying so in their `state_dict`.

wdcp reads and loads a stack's object through a view, which presents its live memory under the
model's own parameter names and shapes. An object of a stack that has no view is refused.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from wdcp.format.tree import Path
from wdcp.training.adapters.base import SavedObject, is_instance, unstorable
from wdcp.training.adapters.wrappers import unwrap

if TYPE_CHECKING:
    from wdcp.training.restore.load_plan import LoadPlan

# For each stack's package, the module of the torch adapter that has its `view_of` function.
_STACKS: dict[str, str] = {}

_UNSUPPORTED_PACKAGES = {"deepspeed": "DeepSpeed", "fairscale": "FairScale"}
_UNSUPPORTED_CLASSES = {
    "ZeroRedundancyOptimizer",
    "FullyShardedDataParallel",
    "DistributedOptimizer",
    "DistributedFusedAdam",
}


class View(ABC):
    """Stands for a stack's object in one save or load. It copies nothing, and is cheap to make.

    A view that has `load_state_dict` may also stand within the `state_dict` of another.
    """

    @property
    def kind(self) -> str:
        """The class name that is stored with the state."""
        return type(self).__name__

    @abstractmethod
    def state_dict(self) -> Any:
        """Return the state, with `Sharded` and `Replicated` values. This runs no collective."""

    @abstractmethod
    def members(self) -> Iterable[tuple[Path, Any]]:
        """Return the weights, optimizers and schedulers within the state, by their paths in it."""

    @abstractmethod
    def check(self, path: Path) -> None:
        """Raise if the stack is set up in a way that cannot be saved."""

    def declarations(self, path: Path) -> Iterable[tuple[Path, Any]]:
        """Return the values whose declarations say which blocks this rank reads in a load."""
        return [(path, self.state_dict())]

    def plan_load(self, saved: SavedObject, path: Path, plan: LoadPlan) -> None:
        plan.hand_over(self, saved.state)


@dataclass(frozen=True)
class FlatMember:
    """Stands for a weight that exists only as a part of a flat parameter."""

    flat: Any
    index: int

    @property
    def requires_grad(self) -> bool:
        return bool(self.flat.requires_grad)

    def requires_grad_(self, flag: bool) -> None:
        self.flat.requires_grad_(flag)


def view_of(value: Any) -> View | None:
    """Return the view of a stack's object, or None for any other value."""
    if isinstance(value := unwrap(value), View):
        return value
    return next(filter(None, (stack.view_of(value) for stack in _imported_stacks())), None)


def check_supported(value: Any, path: Path) -> None:
    """Raise if an object is sharded in a way that wdcp cannot put together again."""
    if view := view_of(value):
        view.check(path)
        return
    value = unwrap(value)
    is_module = is_instance(value, "torch.nn", "Module")
    for one in value.modules() if is_module and _has_ranks() else [value]:
        kind: type = type(one)
        partitioned = any(hasattr(p, "ds_id") for p in getattr(one, "_parameters", {}).values())
        if name := "DeepSpeed" if partitioned else _unsupported(kind):
            hint = "Use one of the stacks in docs/distributed.md, or declare it with wdcp.Sharded."
            raise unstorable(path, f"sharded by {name}, which wdcp cannot put together", hint)


def _imported_stacks() -> Iterator[Any]:
    for package, name in _STACKS.items() if _has_ranks() else ():
        if sys.modules.get(package):
            yield import_module(f"{__package__}.torch.{name}")


def _has_ranks() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized())


@lru_cache(maxsize=1024)
def _unsupported(kind: type) -> str | None:
    for base in kind.__mro__:
        if base.__name__ in _UNSUPPORTED_CLASSES:
            return base.__name__
        if name := _UNSUPPORTED_PACKAGES.get(base.__module__.partition(".")[0]):
            return name
    return None
