"""Reaching into a running `Model.fit`, which shows its callbacks neither its input nor each other.

Keras can begin at any epoch, but not at any batch, and it has no public way to learn that. What
this takes of its internals is all in this file.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

import keras
from keras.src.trainers.epoch_iterator import EpochIterator

from wdcp.errors import UsageError
from wdcp.integrations._keras_workers import workers_protected

# The first and last batch of one call of the train function, and the iterator that it reads.
_Call = tuple[int, int, Iterator[Any]]


class Fit:
    def __init__(self, callback: Any) -> None:
        """Find the `fit` that is calling this callback."""
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("epoch_iterator"), EpochIterator):
            frame = frame.f_back
        if not frame or frame.f_code.co_name != "fit":
            raise UsageError(
                f"WdcpCheckpoint works inside Model.fit(), and found none in Keras "
                f"{keras.__version__}. In a loop of your own, use wdcp.Checkpointer."
            )
        self._callback, self._model = callback, callback.model
        self._input, self._list = frame.f_locals["epoch_iterator"], frame.f_locals["callbacks"]
        self._is_built = False
        self.epochs = range(frame.f_locals["initial_epoch"], frame.f_locals["epochs"])
        # A save must be made before the next batch begins.
        self._list._async_train = False

    @property
    def other_callbacks(self) -> list[Any]:
        return [one for one in self._list.callbacks if one is not self._callback]

    def move_callback_last(self) -> bool:
        """True if it had to move. The hook that is under way then reaches it a second time."""
        callbacks = self._list.callbacks
        if callbacks[-1] is self._callback:
            return False
        callbacks[callbacks.index(self._callback)] = keras.callbacks.Callback()
        callbacks.append(self._callback)
        return True

    def workers_protected(self) -> AbstractContextManager[None]:
        return workers_protected(self._input)

    def start_at(self, epoch: int | None) -> None:
        self._model._initial_epoch = epoch

    def pass_over(self, epochs: int, calls: int) -> None:
        """Take the input through whole epochs and part of the next, as training did.

        The first batch also serves to create the variables that Keras creates in its first step.
        """
        # An epoch that starts a new iterator, and has a known length, need not be read.
        adapter = self._input.data_adapter
        must_read = bool(self._input.steps_per_epoch) or not adapter.num_batches
        workers = getattr(adapter, "enqueuer", None)
        if workers and not must_read:
            adapter.enqueuer = None  # They would keep their unread batches for the next epoch.
        for _ in range(epochs):
            with self._input.catch_stop_iteration():
                for call in self._input._enumerate_iterator():
                    if must_read or not self._is_built:
                        self._read(call)
        if workers:
            adapter.enqueuer = workers
        if calls:
            rest = self._input._enumerate_iterator()
            with self._input.catch_stop_iteration():
                for call in islice(rest, calls):
                    self._read(call)
            _replace_once(self._input, "_enumerate_iterator", lambda _: rest)

    def build_only(self) -> None:
        """For a run that has nothing left to train on."""
        self.pass_over(0, 1)
        self._input.reset()

    def recall_logs(self, logs: Mapping[str, Any]) -> None:
        """An epoch that resumes with no batch left would otherwise end without training logs."""
        _replace_once(
            self._model, "_get_metrics_result_or_logs", lambda usual, last: usual(last or logs)
        )

    def guard_batches(self, guard: Callable[[], AbstractContextManager[object]]) -> None:
        """Run each epoch's batches in this context. No hook tells a callback of an exception."""
        usual = self._input.catch_stop_iteration

        @contextmanager
        def guarded() -> Iterator[None]:
            with guard(), usual():
                yield

        self._input.catch_stop_iteration = guarded

    def _read(self, call: _Call) -> None:
        first, last, iterator = call
        batch = next(iterator)
        if not self._is_built:
            self._build(batch)
        for _ in range(first, last):
            next(iterator, None)

    def _build(self, batch: Any) -> None:
        model, self._is_built = self._model, True
        if keras.backend.backend() != "tensorflow" or model._distribute_strategy:
            return  # There, `fit` has built everything already.
        if model.run_eagerly:
            model._symbolic_build(data_batch=batch)
            return
        import tensorflow as tf

        # Tracing runs nothing, and finds all that a custom `train_step` uses.
        step = model._autoconvert_optionals(model.train_step)
        tf.function(step, autograph=False).get_concrete_function(batch)


def _replace_once(owner: Any, method: str, replacement: Callable[..., Any]) -> None:
    """The replacement is given the usual method, and then the arguments."""

    def once(*arguments: Any) -> Any:
        del vars(owner)[method]
        return replacement(getattr(owner, method), *arguments)

    vars(owner)[method] = once
