"""The random states that decide which batches a loader gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from wdcp.errors import MismatchError
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.base import is_instance

_END: Any = object()


@dataclass(frozen=True)
class RandomState:
    """Reads and sets the global random states, and the generators of some data loaders.

    `loaders` is called each time, because a framework may rebuild them. `hint` ends the error for
    loaders that no longer fit what was saved.
    """

    loaders: Callable[[], Iterable[Any]] = tuple
    hint: str = "Build the loader as it was."

    def get(self) -> dict[str, Any]:
        """Return all the states, as plain values that can be saved."""
        return {"libraries": global_states(), "generators": self.get_generators()}

    def set(self, states: Mapping[str, Any]) -> None:
        self.set_generators(states["generators"])
        set_global_states(states["libraries"])

    def get_generators(self) -> list[Any]:
        """Return the states of the loaders' own generators only."""
        return [generator.get_state() for generator in self._generators()]

    def set_generators(self, states: list[Any]) -> None:
        if len(generators := self._generators()) != len(states):
            raise MismatchError(
                f"The data was saved with {len(states)} random generators of its own, and now has "
                f"{len(generators)}. {self.hint}"
            )
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo whatever the block draws."""
        before = self.get()
        try:
            yield
        finally:
            self.set(before)

    def replay(self, batches: Iterator[Any], count: int, states: Mapping[int, Any]) -> int:
        """Load and drop `count` batches, and return how many there were.

        `states[n]`, where there is one, is set before batch `n` is loaded, counting from 0.
        """
        for number in range(count):
            if state := states.get(number):
                self.set(state)
            if next(batches, _END) is _END:
                return number
        return count

    def _generators(self) -> list[Any]:
        parts = (part for loader in self.loaders() for part in loader_parts(loader))
        found = (getattr(part, "generator", None) for part in parts if not seeds_itself(part))
        return list({id(each): each for each in found if hasattr(each, "set_state")}.values())


def global_states() -> dict[str, Any]:
    """Return the global random state of each library that is in use."""
    states = {name: adapter.objects.random_state() for name, adapter in active_adapters().items()}
    return {name: state for name, state in states.items() if state is not None}


def set_global_states(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        active_adapters()[name].objects.set_random_state(state)


def loader_parts(loader: Any) -> list[Any]:
    """Return a loader with its dataset and all its samplers."""
    parts = [loader]
    for part in parts:
        for name in ("dataset",) * (part is loader) + ("sampler", "batch_sampler"):
            child = getattr(part, name, None)
            if child is not None and not any(child is known for known in parts):
                parts.append(child)
    return parts


def seeds_itself(part: object) -> bool:
    """Return whether this is Accelerate's sampler that makes and seeds a generator each epoch."""
    return is_instance(part, "accelerate.data_loader", "SeedableRandomSampler")
