"""The random states that decide which batches a loader gives."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from wdcp.errors import MismatchError
from wdcp.training.adapters import active_adapters


@dataclass(frozen=True)
class RandomState:
    """The libraries' global states, and the generators that some loaders have of their own."""

    loaders: Callable[[], Iterable[Any]]
    hint: str

    def get(self) -> dict[str, Any]:
        return {"libraries": global_random(), "generators": self.own()}

    def set(self, random: dict[str, Any]) -> None:
        self.set_own(random["generators"])
        set_global_random(random["libraries"])

    def own(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators()]

    def set_own(self, states: list[Any]) -> None:
        if len(generators := self._generators()) != len(states):
            raise MismatchError(
                f"The data was saved with {len(states)} random generators of its own, and now has "
                f"{len(generators)}. {self.hint}"
            )
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    @contextmanager
    def kept(self) -> Iterator[None]:
        now = self.get()
        try:
            yield
        finally:
            self.set(now)

    def _generators(self) -> list[Any]:
        parts = (part for loader in self.loaders() for part in parts_of(loader))
        found = (getattr(part, "generator", None) for part in parts if not seeds_itself(part))
        return list({id(one): one for one in found if hasattr(one, "set_state")}.values())


def global_random() -> dict[str, Any]:
    return {name: one.random_state() for name, one in active_adapters().items()}


def set_global_random(states: dict[str, Any]) -> None:
    for name, state in states.items():
        active_adapters()[name].set_random_state(state)


def parts_of(loader: Any) -> list[Any]:
    parts = [loader]
    for part in parts:
        inside = ("dataset",) if part is loader else ()
        for name in (*inside, "sampler", "batch_sampler"):
            child = getattr(part, name, None)
            if child is not None and not any(child is one for one in parts):
                parts.append(child)
    return parts


def seeds_itself(part: object) -> bool:
    """This sampler of Accelerate's makes its generator late, and seeds it anew at each epoch."""
    return type(part).__name__ == "SeedableRandomSampler"
