"""A Keras 3 callback that saves `Model.fit` at every step, and resumes it. It needs no torch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import keras
import numpy as np

from wdcp import Checkpointer, Stats
from wdcp.format import limits, tree
from wdcp.integrations._keras_fit import Fit
from wdcp.integrations._keras_state import State
from wdcp.integrations.toolkit import split_options
from wdcp.repository.url import Location
from wdcp.training.adapters.numpy import objects as NUMPY

__all__ = ["WdcpCheckpoint"]

_Logs = Mapping[str, Any] | None


class WdcpCheckpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` from the run at `url`, and saves to it after optimizer steps and epochs.

    The options are those of `wdcp.Checkpointer` and its `steps()`. See `docs/keras.md`.
    """

    def __init__(self, url: Location, **options: Any) -> None:
        super().__init__()
        self._url, self._options = url, options
        self._checkpoints: Checkpointer | None = None
        self._open = ExitStack()
        self._random: Any = None

    @property
    def stats(self) -> Stats:
        """What saving has cost in the current or last `fit`."""
        return self._checkpoints.stats if self._checkpoints else Stats()

    def on_train_begin(self, logs: _Logs = None) -> None:
        fit = Fit(self)
        # The others reset themselves in this hook, and have their say on an epoch before its save.
        if fit.move_callback_last():
            return
        self._open.close()  # An earlier `fit` may have failed outside its batches.
        self._fit, self._random = fit, None
        self._open.enter_context(fit.workers_protected())
        self._state = State(self.model, fit.other_callbacks, fit.epochs.start)
        options, self._loop_options = split_options(self._options)
        self._checkpoints = Checkpointer(self._url, self._state.entries, **options)
        self._open.enter_context(self._checkpoints)
        with self._closing_on_failure():
            self._resume(self._checkpoints)
            self._checkpoints.start_loop(**self._loop_options)
        fit.guard_batches(self._closing_on_failure)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        progress = self._state.progress
        self._fit.start_at(None)
        if progress.calls:
            # This epoch has now begun twice, which resets metrics and may lower a rate again.
            self._restore()
            self._fit.recall_logs(progress.logs)
        self._state.forget_saved()
        progress.epoch, progress.finished = epoch, False

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        assert self._checkpoints
        progress = self._state.progress
        progress.calls, progress.logs = progress.calls + 1, _storable(logs)
        if not self._state.is_accumulating:
            self._step += 1
            self._checkpoints.step_done(_metrics(progress.logs))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        assert self._checkpoints
        progress = self._state.progress
        progress.epoch, progress.calls, progress.logs = epoch + 1, 0, _storable(logs)
        with self._closing_on_failure():
            self._checkpoints.save(self._step, _metrics(progress.logs))

    def on_train_end(self, logs: _Logs = None) -> None:
        assert self._checkpoints
        progress = self._state.progress
        self._fit.start_at(None)
        self._state.forget_saved()
        del self._fit  # It holds the training data.
        with self._open:
            # By now the weights may have been replaced by their averages, or by the best ones.
            if not progress.finished and progress.epoch > progress.first_epoch:
                progress.finished = True
                self._checkpoints.save(self._step, _metrics(progress.logs), exact=True)

    def _resume(self, checkpoints: Checkpointer) -> None:
        fit, progress = self._fit, self._state.progress
        at_start = NUMPY.random_state()
        self._step = checkpoints.resume()
        if checkpoints.durable_step is None:
            return
        # A dataset that shuffles itself must draw the same numbers as it did the first time.
        self._random = NUMPY.random_state()
        NUMPY.set_random_state(at_start)
        if progress.epoch < fit.epochs.stop:
            fit.pass_over(progress.epoch - progress.first_epoch, progress.calls)
        else:
            fit.build_only()
        self._restore()
        stopped_early = any(
            isinstance(one, keras.callbacks.EarlyStopping) and one.stopped_epoch
            for one in fit.other_callbacks
        )
        fit.start_at(fit.epochs.stop if stopped_early else progress.epoch)

    def _restore(self) -> None:
        self._state.restore()
        NUMPY.set_random_state(self._random)

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except StopIteration:
            raise  # Only the end of the input.
        except BaseException:
            with self._open:
                raise


def _storable(logs: _Logs) -> dict[str, Any]:
    return {key: one for key, one in (logs or {}).items() if type(one) in (float, np.ndarray)}


def _metrics(logs: Mapping[str, Any]) -> dict[str, float]:
    """The logs that are single numbers. An F1 score for each class, for one, is not."""
    numbers = ((tree.dotted((key,)), one) for key, one in logs.items() if type(one) is float)
    return dict(islice(numbers, limits.MAX_METRICS))
