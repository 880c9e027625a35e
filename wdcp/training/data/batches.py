"""A data loader's position, as something that can be saved."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Generic, Self, TypeVar

from wdcp.errors import MismatchError, UsageError
from wdcp.training.data.random_state import RandomState, loader_parts, seeds_itself
from wdcp.training.data.workers import protect_workers

T = TypeVar("T")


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
        if getattr(loader, "use_stateful_dataloader", False):
            raise UsageError(
                "This loader starts its first epoch when it is prepared, so wdcp cannot repeat "
                "one. Turn Accelerate's use_stateful_dataloader off."
            )
        self._loader, self._random = loader, RandomState(lambda: [loader])
        self._epoch = self.used = 0  # `used` counts the batches of this epoch that were given out.
        # The random states before the epoch began, and before its latest batch was loaded.
        self._random_at_start: dict[str, Any] | None = None
        self._random_at_last: dict[str, Any] | None = None
        self._iterator: Iterator[T] | None = None
        self._has_started = False

    @property
    def epoch(self) -> int:
        """The epoch that the latest batch came from, counted from 0."""
        return self._epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            if self._iterator is None:
                self._iterator = self._open_epoch(None)
            with suppress(StopIteration):
                return self._next(self._iterator)
            if not self.used:
                raise UsageError("The loader gave no batch. Is its dataset smaller than one?")
            self.seek(self._epoch + 1)

    def rest_of_epoch(self, skipped: Iterable[T] | None = None) -> Iterator[T]:
        """Yield what is left of this epoch, for a loop that counts epochs itself.

        `skipped` is a loader that already leaves out the used batches, to be read in their place.
        """
        iterator = self._open_epoch(skipped)
        with suppress(StopIteration):
            while True:
                yield self._next(iterator)

    def seek(self, epoch: int, used: int = 0) -> None:
        """Move to the point where `used` batches of `epoch` have been given out."""
        self._epoch, self.used, self._iterator = epoch, used, None

    def set_loader_epoch(self, loader: Any, epoch: int) -> None:
        """Call `set_epoch` on the loader, its dataset and its samplers. A subclass may do less."""
        for part in loader_parts(loader):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "used": self.used,
            "random_at_start": self._random_at_start,
            "random_at_last": self._random_at_last,
            "generators": self._random.get_generators(),
            "seeds": [
                part.initial_seed for part in loader_parts(self._loader) if seeds_itself(part)
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.set_generators(state["generators"])
        samplers = filter(seeds_itself, loader_parts(self._loader))
        for sampler, seed in zip(samplers, state.get("seeds", ()), strict=False):
            sampler.initial_seed = seed
        self.seek(state["epoch"], state["used"])
        self._random_at_start = state["random_at_start"]
        self._random_at_last = state.get("random_at_last")

    def _next(self, iterator: Iterator[T]) -> T:
        random, batch = self._random.get(), next(iterator)
        self.used, self._random_at_last = self.used + 1, random
        return batch

    def _open_epoch(self, skipped: Iterable[T] | None) -> Iterator[T]:
        """Return an iterator at the current position."""
        if skipped is None:
            if self._epoch and not self._has_started:
                self._start_persistent_workers()
            self._has_started = True
            if not self.used:
                return self._start(self._loader)
        with self._random.preserved():
            if self._random_at_start:
                self._random.set(self._random_at_start)
            if skipped is not None:
                # A loader may draw its shuffle only with its first batch, so that is loaded now.
                iterator = self._start(skipped)
                return chain(list(islice(iterator, 1)), iterator)
            iterator = self._start(self._loader)
            # A loader that looks ahead, as Accelerate's does, makes the next batch with the last.
            found = self._random.replay(iterator, self.used, {self.used - 1: self._random_at_last})
        if found < self.used:
            raise MismatchError(
                f"The run was saved {self.used} batches into an epoch, and this loader has only "
                f"{found}. Use the same data and batch size, or skip this entry on resuming."
            )
        return iterator

    def _start(self, loader: Iterable[T]) -> Iterator[T]:
        self._random_at_start = self._random.get()
        self.set_loader_epoch(loader, self._epoch)
        return iter(protect_workers(loader))

    def _start_persistent_workers(self) -> None:
        """Starting them draws a seed. The unbroken run did that in its first epoch only."""
        if getattr(self._loader, "persistent_workers", False):
            with self._random.preserved():
                self.set_loader_epoch(self._loader, 0)
                # Accelerate's wrapper would start nothing before its first batch.
                iter(protect_workers(getattr(self._loader, "base_dataloader", self._loader)))
