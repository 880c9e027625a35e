"""A data loader's position, as something that can be saved."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self, TypeVar

from wdcp.errors import UsageError
from wdcp.training.data.position import Position

T = TypeVar("T")


class Batches(Position[T]):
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
        super().__init__(loader)
        self._iterator: Iterator[T] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            if self._iterator is None:
                self._iterator = self._rest_of_epoch()
            with suppress(StopIteration):
                return self._next(self._iterator)
            if not self._used:
                raise UsageError("The loader gave no batch. Is its dataset smaller than one?")
            self._epoch, self._used, self._iterator = self._epoch + 1, 0, None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._iterator = None
