"""The position in the training data, which Lightning does not restore within an epoch.

As `Batches` does, this goes back to the random states that decided the order, and loads and drops
the batches that were used. Loaders that can save their own position are left to do so.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from wdcp import MismatchError
from wdcp.integrations.lightning._entries import State, logger
from wdcp.integrations.toolkit import RandomState

_HINT = 'Build the loaders as they were, or pass skip="data" to start the epoch again.'


class DataPosition:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._random = RandomState(self._loaders, _HINT)
        self.has_validated = False
        # The epoch and the random states in which the loaders were made.
        self._built: tuple[int, State] | None = None
        self._at_start: State = {}
        # After Lightning's own resume, an epoch keeps the iterator that was made with the loaders,
        # and counts its batches from where the checkpoint was.
        self._kept_iterator, self._first = False, 0
        # For each loader that has run out and begun again: the last fetch at which it did.
        self._cycles: dict[int, tuple[int, State]] = {}
        self._saved: State | None = None

    def state(self) -> State:
        fetcher, loaders = self._loop._data_fetcher, self._loaders()
        stateful = all(map(_is_stateful, loaders))
        return {
            "ranks": self._trainer.world_size,
            "has_validated": self.has_validated,
            "built": self._built,
            "at_start": self._at_start,
            "kept_iterator": self._kept_iterator,
            "first": self._first,
            "cycles": self._cycles,
            "fetched": fetcher.fetched,
            "length": fetcher.length,
            "generators": self._random.get_generators(),
            "loaders": [loader.state_dict() for loader in loaders] if stateful else [],
            # Without a length, Lightning reads a batch ahead, and the loader counts it as used.
            "ahead": getattr(fetcher, "batches", []) if stateful else [],
        }

    def restore(self, saved: State) -> None:
        """Build the loaders in their saved epoch and random states. The position is set later."""
        if not saved:
            logger.warning("This step was saved without a data position. Its epoch starts again.")
            return
        if saved["ranks"] != self._trainer.world_size:
            raise MismatchError(
                f"The data position was saved at a world size of {saved['ranks']}, and is resumed "
                f'at {self._trainer.world_size}. Pass skip="data" to start the epoch again.'
            )
        epochs = self._loop.epoch_progress.current
        # Without this record, the script has built them already, for `estimated_stepping_batches`.
        if saved["built"]:
            now, (then, random) = epochs.completed, saved["built"]
            RandomState().set({"libraries": random, "generators": []})
            epochs.processed = epochs.completed = then
            self._loop._combined_loader = None  # A tuner may have built them for its trials.
            self._loop.setup_data()
            epochs.processed = epochs.completed = now
        self._saved, self.has_validated = saved, saved["has_validated"]
        if self.has_validated:
            self._start_validation_workers()

    def build_loaders(self, build: Callable[[], None]) -> None:
        if self._saved:
            return  # A reload that is due has to wait for the saved random states.
        if self._loop._combined_loader is None or self._loop._should_reload_train_dl:
            self._built = self._trainer.current_epoch, RandomState().get()["libraries"]
        build()

    def start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        self._at_start, self._cycles = self._random.get(), {}
        iterator = fetcher.combined_loader._iterator
        start(fetcher)
        self._kept_iterator = fetcher.combined_loader._iterator is iterator
        self._first = fetcher.fetched
        if len(self._loaders()) > 1:
            self._watch_cycles(fetcher)

    def return_to_epoch_end(self) -> None:
        if saved := self._saved:
            if saved["loaders"]:
                self._load_loaders(saved, self._loop._data_fetcher)
            self._random.set_generators(saved["generators"])
        self._saved = None

    def return_to_batch(self, start: Callable[[Any], None], fetcher: Any) -> bool:
        """Start the epoch and skip the used batches. Return False if no position was loaded."""
        saved, self._saved = self._saved, None
        if not saved:
            return False
        if saved["length"] != fetcher.length:
            raise MismatchError(
                f"The run was saved within an epoch of {saved['length']} batches, and an epoch "
                f"now has {fetcher.length}. {_HINT}"
            )
        self._random.set(saved["at_start"])
        batches = self._loop.epoch_loop
        batches.restarting = saved.get("kept_iterator", False)
        self.start_epoch(start, fetcher)
        batches.restarting = False
        fetcher.fetched = self._first = saved.get("first", fetcher.fetched)
        if saved["loaders"]:
            self._load_loaders(saved, fetcher)
        else:
            self._replay(saved, fetcher)
        self._random.set_generators(saved["generators"])
        return True

    def stop_validation_workers(self) -> None:
        """Stop the workers that `restore` started. Lightning stops only those that it has used."""
        validation = self._loop.epoch_loop.val_loop
        if validation._data_fetcher is None and validation._combined_loader is not None:
            validation._combined_loader.reset()

    def _replay(self, saved: State, fetcher: Any) -> None:
        first = fetcher.fetched  # This is 1 if Lightning has read a batch ahead.
        states = {fetch - first: random for fetch, random in saved["cycles"].values()}
        # A `training_step` that takes `dataloader_iter` fetches through this wrapper.
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        self._random.replay(batches, saved["fetched"] - first, states)
        if fetcher.fetched < saved["fetched"]:
            raise MismatchError(
                f"The run was saved {saved['fetched']} batches into an epoch, and the data now "
                f"ends after {fetcher.fetched}. {_HINT}"
            )

    def _load_loaders(self, saved: State, fetcher: Any) -> None:
        if sum(map(_is_stateful, self._loaders())) != len(saved["loaders"]):
            raise MismatchError(f"The run was saved with other kinds of loader. {_HINT}")
        fetcher.combined_loader._load_state_dicts(saved["loaders"])
        fetcher.iterator = iter(fetcher.combined_loader)
        fetcher.fetched, fetcher.batches = saved["fetched"], saved["ahead"]

    def _watch_cycles(self, fetcher: Any) -> None:
        """Record the random states in which a shorter loader starts again, until the epoch ends."""
        start, stop = fetcher._start_profiler, fetcher._stop_profiler
        before: list[Any] = []

        def before_fetch() -> None:
            before[:] = list(fetcher.combined_loader._iterator.iterators), self._random.get()
            start()

        def after_fetch() -> None:
            stop()
            iterators, random = before
            for number, iterator in enumerate(fetcher.combined_loader._iterator.iterators):
                if iterator is not iterators[number]:
                    self._cycles[number] = fetcher.fetched, random

        fetcher._start_profiler, fetcher._stop_profiler = before_fetch, after_fetch

    def _start_validation_workers(self) -> None:
        """Start persistent workers now. They draw a seed, which only the first validation did."""
        validation = self._loop.epoch_loop.val_loop
        self._trainer.validating = True
        validation.setup_data()
        self._trainer.training = True
        for loader in getattr(validation._combined_loader, "flattened", ()):
            if getattr(loader, "persistent_workers", False):
                iter(loader)

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
