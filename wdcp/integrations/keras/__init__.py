"""A Keras 3 callback that saves `Model.fit` at every step, and resumes it. It needs no torch."""

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from wdcp import Checkpointer, Stats
from wdcp.integrations.keras._fit import Fit, watch_fits
from wdcp.integrations.keras._state import State
from wdcp.integrations.toolkit import RandomState, numeric_metrics, split_options

__all__ = ["WdcpCheckpoint"]

_Logs = Mapping[str, Any] | None
logger = logging.getLogger("wdcp")


class WdcpCheckpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` from the run at `url`, and saves to it after optimizer steps and epochs.

    The options are those of `wdcp.Checkpointer` and its `steps()`. See `docs/keras.md`.
    """

    def __init__(self, url: str | os.PathLike[str], **options: Any) -> None:
        super().__init__()
        self._url, self._options, self._open = url, options, ExitStack()
        self._is_new = self._is_restored = self._is_over = False

    @property
    def stats(self) -> Stats:
        """What saving has cost in the current or last `fit`."""
        return self._checkpoints.stats if hasattr(self, "_checkpoints") else Stats()

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._open.close()  # An earlier `fit` may have failed outside its batches.
        self._fit = Fit(self, self._open)
        self._state = State(self.model, self._fit.other_callbacks)
        self._epochs = (self.params or {}).get("epochs", sys.maxsize)
        losses = (self._fit.losses | self._state.losses).items()
        if lost := [f"Without {', '.join(names)}, {loss}." for loss, names in losses if names]:
            logger.warning("This Keras lacks private names that 3.16 has. %s", " ".join(lost))
        options, loop_options = split_options(self._options)
        with self._fit.closing_on_failure():
            self._checkpoints = Checkpointer(self._url, self._state.entries, **options)
            self._open.enter_context(self._checkpoints)
            self._resume()
            self._checkpoints.start_loop(**loop_options)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        progress = self._state.progress
        self._fit.start_at(None)
        if self._is_new:
            progress.first_epoch, progress.epoch, self._is_new = epoch, epoch, False
        if self._is_restored and progress.calls:
            # This epoch has now begun twice, which resets metrics and may lower a rate again.
            self._restore()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if self._is_over or not self._is_restored:
            self._discard_batch()
            return
        progress = self._state.progress
        progress.calls, progress.logs = progress.calls + 1, _storable(logs)
        progress.finished = False
        self._state.forget_saved()
        if not self._state.is_accumulating:
            self._step += 1
            self._checkpoints.step_done(numeric_metrics(progress.logs))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if self._is_over or not self._is_restored:
            self._restore()  # Undo what the other callbacks did after the discarded batch.
            return
        progress = self._state.progress
        progress.epoch, progress.calls, progress.logs = progress.epoch + 1, 0, _storable(logs)
        if epoch + 1 < self._epochs <= progress.epoch:
            self.model.stop_training = True  # `fit` could not be told which epochs were done.
        with self._fit.closing_on_failure():
            self._checkpoints.save(self._step, numeric_metrics(progress.logs))

    def on_train_end(self, logs: _Logs = None) -> None:
        progress = self._state.progress
        self._fit.start_at(None)
        del self._fit  # It holds the training data.
        with self._open:
            if not self._is_restored:
                self._restore()
            self._state.forget_saved()
            # By now the weights may have been replaced by their averages, or by the best ones.
            if not progress.finished and progress.epoch > progress.first_epoch:
                progress.finished = True
                self._checkpoints.save(self._step, numeric_metrics(progress.logs), exact=True)
            self._checkpoints.end_loop()

    def _resume(self) -> None:
        """Read the checkpoint, and bring `fit` as near to where it was as Keras allows."""
        fit, progress, random = self._fit, self._state.progress, RandomState()
        # A dataset that shuffles itself must draw the same numbers as it did the first time.
        with random.preserved():
            self._step, self._saved_random = self._checkpoints.resume(), random.get()
        self._is_new = self._is_restored = self._checkpoints.staged_step is None
        self._is_over = False
        if self._is_new:
            return
        if not fit.has_input:
            # Only a batch of training can create the variables, so one must run in any case.
            fit.start_at(min(progress.epoch, self._epochs - 1))
            return
        if progress.epoch < self._epochs:
            fit.skip_input(progress.epoch - progress.first_epoch, progress.calls)
        else:
            fit.skip_input(1, 0)  # Nothing is left to train, but the variables must be created.
        self._restore()
        fit.start_at(self._epochs if self._is_over else progress.epoch)
        if progress.calls:
            fit.add_to_next_epoch_logs(progress.logs)

    def _discard_batch(self) -> None:
        """Overwrite a batch that ran before the restore, or after the run's end."""
        progress = self._state.progress
        self._restore()
        if self._is_over:
            self.model.stop_training = True
            return
        if not progress.calls:
            # The restore has also undone what the callbacks did as this epoch began.
            for callback in self._fit.other_callbacks:
                callback.on_epoch_begin(progress.epoch, {})
        self.model.reset_metrics()
        progress.calls = 1

    def _restore(self) -> None:
        self._state.restore()
        RandomState().set(self._saved_random)
        self._is_restored = True
        self._is_over = self._state.progress.epoch >= self._epochs or self._state.stopped_early


def _storable(logs: _Logs) -> dict[str, Any]:
    return {key: one for key, one in (logs or {}).items() if type(one) in (float, np.ndarray)}


watch_fits(WdcpCheckpoint)
