"""How far a loader is into its epoch, and how to bring a new loader to that very point."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from wdcp.errors import MismatchError, UsageError
from wdcp.training.data.random_state import RandomState, parts_of, seeds_itself

T = TypeVar("T")

_END: Any = object()


class Position(Generic[T]):
    """It starts an epoch again from its first random states, and drops the batches it has used."""

    def __init__(self, loader: Iterable[T]) -> None:
        if getattr(loader, "use_stateful_dataloader", False):
            raise UsageError(
                "This loader starts its first epoch when it is prepared, so wdcp cannot repeat "
                "one. Turn Accelerate's use_stateful_dataloader off."
            )
        self._loader = loader
        self._random = RandomState(lambda: [loader], "Build the loader as it was.")
        self._epoch = self._used = 0
        self._random_at_start: dict[str, Any] | None = None
        self._random_at_last: dict[str, Any] | None = None
        self._has_started = False

    @property
    def epoch(self) -> int:
        """The epoch that the latest batch came from, counted from 0."""
        return self._epoch

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "used": self._used,
            "random_at_start": self._random_at_start,
            "random_at_last": self._random_at_last,
            "generators": self._random.own(),
            "seeds": [part.initial_seed for part in parts_of(self._loader) if seeds_itself(part)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.set_own(state["generators"])
        seeded = filter(seeds_itself, parts_of(self._loader))
        for part, seed in zip(seeded, state.get("seeds", ()), strict=False):
            part.initial_seed = seed
        self._epoch, self._used = state["epoch"], state["used"]
        self._random_at_start = state["random_at_start"]
        self._random_at_last = state.get("random_at_last")

    def _rest_of_epoch(self, skipped: Iterable[T] | None = None) -> Iterator[T]:
        """`skipped` is a loader that leaves out the used batches by itself."""
        if skipped is not None:
            return self._take_over(skipped)
        if self._epoch and not self._has_started:
            self._start_persistent_workers(self._loader)
        self._has_started = True
        return self._catch_up() if self._used else self._start(self._loader)

    def _next(self, iterator: Iterator[T]) -> T:
        random, batch = self._random.get(), next(iterator)
        self._used, self._random_at_last = self._used + 1, random
        return batch

    def _start(self, loader: Iterable[T]) -> Iterator[T]:
        self._random_at_start = self._random.get()
        self._set_epoch(loader, self._epoch)
        return iter(loader)

    def _set_epoch(self, loader: Any, epoch: int) -> None:
        for part in parts_of(loader):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def _start_persistent_workers(self, loader: Iterable[T]) -> None:
        """That draws a seed, which only the first epoch did."""
        if getattr(loader, "persistent_workers", False):
            with self._random.kept():
                self._set_epoch(loader, 0)
                start_workers(loader)

    def _catch_up(self) -> Iterator[T]:
        with self._random.kept():
            if self._random_at_start:
                self._random.set(self._random_at_start)
            iterator = self._start(self._loader)
            found = sum(1 for _ in islice(iterator, self._used - 1))
            # A loader that looks ahead, as Accelerate's does, makes the next batch in this call.
            if self._random_at_last:
                self._random.set(self._random_at_last)
            found += next(iterator, _END) is not _END
        if found < self._used:
            raise MismatchError(
                f"The run was saved {self._used} batches into an epoch, and this loader has only "
                f"{found}. Use the same data and batch size, or skip this entry on resuming."
            )
        return iterator

    def _take_over(self, skipped: Iterable[T]) -> Iterator[T]:
        with self._random.kept():
            if self._random_at_start:
                self._random.set(self._random_at_start)
            iterator = self._start(skipped)
            return chain(list(islice(iterator, 1)), iterator)


def start_workers(loader: Iterable[Any]) -> None:
    # Accelerate's wrapper would start nothing before its first batch.
    iter(getattr(loader, "base_dataloader", loader))
