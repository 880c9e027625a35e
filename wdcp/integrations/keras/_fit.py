"""Access to a running `Model.fit`, which shows its callbacks neither its input nor each other."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from itertools import islice
from types import SimpleNamespace
from typing import Any

import keras

from wdcp.integrations._patching import missing, wrapped
from wdcp.integrations.keras._workers import workers_protected

_this_thread = threading.local()


def watch_fits(kind: type) -> None:
    """Wrap two methods of Keras, so that a callback of this kind can find its `fit`.

    `fit` resets its input, and then begins its list of callbacks. Any other `fit` runs as before.
    """

    def reset(self: Any) -> Any:
        _this_thread.input = weakref.ref(self)
        return usual_reset(self)

    def on_train_begin(self: Any, logs: Any = None) -> Any:
        iterator = vars(_this_thread).pop("input", lambda: None)()
        for ours in [one for one in getattr(self, "callbacks", ()) if isinstance(one, kind)]:
            # The others must reset themselves before a resume, and end an epoch before its save.
            self.callbacks = [*(one for one in self.callbacks if one is not ours), ours]
            vars(ours)["_found"] = self, iterator
        return usual_begin(self, logs)

    usual_begin = keras.callbacks.CallbackList.on_train_begin
    keras.callbacks.CallbackList.on_train_begin = wraps(usual_begin)(on_train_begin)
    if not missing(keras, "src.trainers.epoch_iterator.EpochIterator.reset"):
        input_class = keras.src.trainers.epoch_iterator.EpochIterator
        usual_reset = input_class.reset
        input_class.reset = wraps(usual_reset)(reset)


class Fit:
    """The `fit` that is calling `callback`. `resources` are closed if its batches fail."""

    def __init__(self, callback: Any, resources: ExitStack) -> None:
        self._list, self._input = vars(callback).pop("_found", (None, None))
        self._model, self._resources = callback.model, resources
        self._is_built = keras.backend.backend() != "tensorflow"  # The others build before `fit`.
        self.other_callbacks = self._list.callbacks[:-1] if self._list else []

        names = ["_enumerate_iterator", "catch_stop_iteration", "steps_per_epoch"]
        names += ["data_adapter.num_batches"]
        held = getattr(getattr(self._input, "data_adapter", None), "__dict__", {})
        if any(isinstance(one, keras.utils.PyDataset) for one in held.values()):
            names += ["data_adapter.enqueuer"]
        found = SimpleNamespace(Model=self._model, CallbackList=self._list, input=self._input)
        for_input = missing(found, "Model.train_function", *(f"input.{name}" for name in names))
        for_order = missing(found, "CallbackList._async_train")
        # Each consequence, with the missing names that cause it.
        self.losses = {
            "a resume is not exact, since it begins the interrupted epoch again, perhaps in "
            "another order, and discards the first batch": for_input,
            "a resume numbers the remaining epochs anew": missing(found, "Model._initial_epoch"),
            "the other callbacks' state is not saved": missing(found, "CallbackList.callbacks"),
            "saves are only consistent if the callback is passed in a list": for_order,
        }
        self.has_input = not for_input
        if self.has_input:
            # No hook tells a callback of an exception, but each epoch runs in this context.
            self._wrap_input("catch_stop_iteration", self.closing_on_failure)
        resources.enter_context(workers_protected(self._input))
        if not for_order:
            self._list._async_train = False  # A save must be made before the next batch begins.

    def start_at(self, epoch: int | None) -> None:
        if hasattr(self._model, "_initial_epoch"):
            self._model._initial_epoch = epoch

    def skip_input(self, epochs: int, calls: int) -> None:
        """Advance the input by whole epochs, and then by some calls of the train function."""
        # An epoch that starts a new iterator, and has a known length, need not be read.
        adapter = self._input.data_adapter
        must_read = bool(self._input.steps_per_epoch) or not adapter.num_batches
        workers = getattr(adapter, "enqueuer", None)
        if workers and not must_read:
            adapter.enqueuer = None  # The workers would keep unread batches for the next epoch.
        for _ in range(epochs):
            with self._input.catch_stop_iteration():
                for call in self._input._enumerate_iterator():
                    if must_read or not self._is_built:
                        self._read(*call)
        if workers:
            adapter.enqueuer = workers
        if calls:
            begun = [self._input._enumerate_iterator()]
            with self._input.catch_stop_iteration():
                for call in islice(begun[0], calls):
                    self._read(*call)
            self._wrap_input("_enumerate_iterator", lambda usual: begun.pop() if begun else usual())

    def add_to_next_epoch_logs(self, saved: Mapping[str, Any]) -> None:
        """Supply the training logs that an epoch lacks if it resumes with no batch left."""
        unused = [dict(saved)]
        first = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: logs.update(unused.pop() | logs if unused else {})
        )
        self._list.callbacks = [first, *self._list.callbacks]

    @contextmanager
    def closing_on_failure(self, inner: Callable[[], Any] = nullcontext) -> Iterator[None]:
        try:
            with inner():
                yield
        except BaseException:
            with self._resources:
                raise

    def _wrap_input(self, method: str, wrapper: Callable[..., Any]) -> None:
        self._resources.enter_context(wrapped(self._input, method, wrapper))

    def _read(self, first_batch: int, last_batch: int, iterator: Iterator[Any]) -> None:
        if self._is_built:
            next(iterator)
            for _ in range(first_batch, last_batch):
                next(iterator, None)
        else:
            # Keras creates variables in its first step. The restore overwrites what this trains.
            self._model.train_function(iterator)
            self._is_built = True
