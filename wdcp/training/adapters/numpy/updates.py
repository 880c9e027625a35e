"""Optimizers whose state is NumPy arrays. NumPy has none, so they have to describe themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.save.flatten import Flattener


class ArrayOptimizer(ABC):
    """An entry whose `state_dict` holds arrays, and that knows which of them move together."""

    @abstractmethod
    def specs(self, name_of: Callable[[Any], str | None]) -> Iterable[OptimizerSpec]:
        """Describe each weight that it steps. `name_of` gives an array's name in the state."""


def specs(value: Any, flat: Flattener) -> Iterable[OptimizerSpec]:
    return value.specs(flat.name_of) if isinstance(value, ArrayOptimizer) else ()


def before_each_step(callback: Callable[[], None]) -> Callable[[], None]:
    return lambda: None
