"""Optimizers whose state is NumPy arrays. NumPy has none, so they have to describe themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from wdcp.codec.hints import Hints
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.save.flatten import Flattener


class ArrayOptimizer(ABC):
    """An object whose `state_dict` holds NumPy arrays, and that says which weight each is for."""

    @abstractmethod
    def trained(self) -> Iterable[tuple[Any, Mapping[str, Any], Mapping[str, Any]]]:
        """Yield each weight that it steps, with its state by key and any known settings by name.

        This is called after every `state_dict` of a save, and must give the same arrays as they.
        """


def specs(flat: Flattener) -> Iterator[OptimizerSpec]:
    return (spec for value in flat.objects.values() for spec in _specs_of(value, flat))


def _specs_of(value: Any, flat: Flattener) -> Iterator[OptimizerSpec]:
    for weight, state, settings in value.trained() if isinstance(value, ArrayOptimizer) else ():
        yield OptimizerSpec(
            kind=str(settings.get("name", type(value).__name__)),
            weight=flat.name_of(weight),
            state={key: name for key, array in state.items() if (name := flat.name_of(array))},
            counter=None,
            active=True,
            hints=Hints.of(value, settings),
            hooked=False,
        )


def before_each_step(callback: Callable[[], None]) -> Callable[[], None]:
    return lambda: None
