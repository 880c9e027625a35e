"""A data loader's position, as something that can be saved."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Generic, Self, TypeVar

from wdcp.errors import MismatchError, UsageError
from wdcp.training.adapters import active_adapters

T = TypeVar("T")

_END: Any = object()


class Batches(Generic[T]):
    """An endless iterator over a loader, which resumes at the same batch of the same shuffle.

    Put it in the state. It yields what `for epoch in count(): yield from loader` would, calling
    `set_epoch` wherever there is one. To resume, it starts the epoch again from the random states
    that it began with, and loads and drops the batches that were already used.
    """

    def __init__(self, loader: Iterable[T]) -> None:
        if isinstance(loader, Iterator) or not hasattr(loader, "__iter__"):
            raise UsageError(
                "Batches needs something that it can iterate again for each epoch, such as a "
                f"DataLoader, not a {type(loader).__name__}."
            )
        self._loader = loader
        self._epoch = self._used = 0
        self._iterator: Iterator[T] | None = None
        self._random_at_start: dict[str, Any] | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the latest batch came from, counted from 0."""
        return self._epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._iterator is None:
            self._iterator = self._catch_up() if self._used else self._start()
        while (batch := next(self._iterator, _END)) is _END:
            if not self._used:
                raise UsageError("The loader gave no batch. Is its dataset smaller than one?")
            self._epoch, self._used = self._epoch + 1, 0
            self._iterator = self._start()
        self._used += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "used": self._used,
            "random_at_start": self._random_at_start,
            "generators": [generator.get_state() for generator in self._generators()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_random({"libraries": {}, "generators": state["generators"]})
        self._epoch, self._used = state["epoch"], state["used"]
        self._random_at_start, self._iterator = state["random_at_start"], None

    def _start(self) -> Iterator[T]:
        self._random_at_start = self._random()
        return self._iterate(self._epoch)

    def _iterate(self, epoch: int) -> Iterator[T]:
        for part in self._parts():
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)
        return iter(self._loader)

    def _catch_up(self) -> Iterator[T]:
        now = self._random()
        try:
            if self._epoch and getattr(self._loader, "persistent_workers", False):
                # Starting the workers draws a seed, which only the first epoch did.
                self._iterate(0)
            self._set_random(self._random_at_start or now)
            iterator = self._start()
            found = sum(1 for _ in islice(iterator, self._used))
        finally:
            self._set_random(now)
        if found < self._used:
            raise MismatchError(
                f"The run was saved {self._used} batches into an epoch, and this loader has only "
                f"{found}. Use the same data and batch size, or skip this entry on resuming."
            )
        return iterator

    def _parts(self) -> list[Any]:
        loader = self._loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        inner = [getattr(loader, name, None) for name in ("dataset", "sampler")]
        parts = (loader, *inner, batch_sampler, getattr(batch_sampler, "sampler", None))
        return list({id(part): part for part in parts if part is not None}.values())

    def _generators(self) -> list[Any]:
        found = (getattr(part, "generator", None) for part in self._parts())
        return list({id(one): one for one in found if hasattr(one, "set_state")}.values())

    def _random(self) -> dict[str, Any]:
        return {
            "libraries": {name: one.random_state() for name, one in active_adapters().items()},
            "generators": [generator.get_state() for generator in self._generators()],
        }

    def _set_random(self, random: dict[str, Any]) -> None:
        generators = self._generators()
        if len(generators) != len(random["generators"]):
            raise MismatchError(
                f"The loader was saved with {len(random['generators'])} random generators of its "
                f"own, and now has {len(generators)}. Build it as it was."
            )
        for generator, state in zip(generators, random["generators"], strict=True):
            generator.set_state(state)
        for name, state in random["libraries"].items():
            active_adapters()[name].set_random_state(state)
