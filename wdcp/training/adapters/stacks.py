"""The training stacks that shard a state without saying so in their `state_dict`.

wdcp reads and loads a stack's object through a view, which presents its live memory under the
model's own parameter names and shapes. An object of a stack that has no view is refused.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from wdcp.format.tree import Path
from wdcp.training.adapters.base import SavedObject, is_instance, unstorable
from wdcp.training.adapters.wrappers import unwrap
from wdcp.training.distributed.declarations import Declaration

if TYPE_CHECKING:
    from wdcp.training.restore.load_plan import LoadPlan

# For each stack's package, the module of the torch adapter that has its `view_of` function.
_STACKS = {
    "torch.distributed.optim": "zero",
    "torch.distributed.fsdp": "fsdp",
    "deepspeed": "deepspeed",
}

_UNSUPPORTED_PACKAGES = {"deepspeed": "DeepSpeed", "fairscale": "FairScale"}
_UNSUPPORTED_CLASSES = {
    "DistributedOptimizer": "Megatron's or torch's DistributedOptimizer",
    "DistributedFusedAdam": "Apex's DistributedFusedAdam",
}

# The modules that were in the last state that held each optimizer.
_models_beside: WeakKeyDictionary[Any, list[ref[Any]]] = WeakKeyDictionary()


class View(ABC):
    """Stands for a stack's object in one save or load. It copies nothing, and is cheap to make.

    A view may also stand within the `state_dict` of another.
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

    def contents(self) -> Iterable[Any]:
        """Return the objects that this view saves, and that cannot also be saved by themselves."""
        return ()

    def expected_state(self) -> Any | None:
        """Return what the state will be laid out like, or None if its present one shows that."""
        return None

    def declarations(self) -> Iterable[tuple[Any, Declaration]]:
        """Return tensors that may be elsewhere in the state, each with how a save stores it."""
        return ()

    def buffers(self) -> Iterable[Any]:
        """Return the buffers of any module that this view stands for."""
        return ()

    @abstractmethod
    def plan_load(self, saved: SavedObject, path: Path, plan: LoadPlan) -> None:
        """Add the loading of a saved state to the plan, or else say why it does not fit."""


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


def is_flattened(weight: Any) -> bool:
    """Return whether a weight is one of FSDP1's flat parameters, or a range of one."""
    return bool(getattr(weight, "_fsdp_flattened", False))


def has_hidden_master(weight: Any) -> bool:
    """Return whether ZeRO stage 1 or 2 overwrites a weight from a master at each step."""
    return hasattr(weight, "_hp_mapping")


def pair_with_models(objects: Sequence[Any]) -> None:
    """Note which modules a state holds beside each optimizer.

    An optimizer of FSDP1's parameters has no link to the model, which alone knows their layout.
    """
    models = [ref(one) for one in objects if is_instance(one, "torch.nn", "Module")]
    for one in objects if _has_ranks() else ():
        if is_instance(one, "torch.optim", "Optimizer"):
            _models_beside[one] = models


def models_beside(optimizer: Any) -> list[Any]:
    return [model for held in _models_beside.get(optimizer, ()) if (model := held()) is not None]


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
            if name == "DeepSpeed":
                hint = "Put the engine in the state instead. It has the model and the optimizer."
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
        if base.__module__ == "deepspeed.runtime.lr_schedules":
            return None
        package = base.__module__.partition(".")[0]
        if name := _UNSUPPORTED_PACKAGES.get(package) or _UNSUPPORTED_CLASSES.get(base.__name__):
            return name
    return None
