"""Making a resume exact, by wrapping private methods of Lightning's loops.

`ExactFit` finishes each step before the next batch is loaded or the next epoch begins, so the
public hooks find nothing left to save. It also saves the data position and the running metrics.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar

from wdcp.integrations._patching import wrapped
from wdcp.integrations.lightning import _entries as entries
from wdcp.integrations.lightning import _weight_callbacks as weight_callbacks
from wdcp.integrations.lightning._data import DataPosition
from wdcp.integrations.lightning._entries import State
from wdcp.integrations.lightning._fit import Entry, Fit
from wdcp.integrations.lightning._metrics import RunningMetrics
from wdcp.integrations.toolkit import RandomState

Method = Callable[..., Any]


class ExactFit(Fit):
    # These are kept from the resume until the loop is back where it was.
    _mid_epoch_progress: State | None = None
    _random: State | None = None

    def attach(self) -> None:
        super().attach()
        self._epochs, self._batches = self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop
        self._data, self._metrics = DataPosition(self.trainer), RunningMetrics(self.trainer)
        self._entries |= {
            "progress": Entry(partial(entries.progress, self.trainer), self._set_progress),
            "metrics": Entry(self._metrics.state, self._metrics.restore),
            "data": Entry(self._data.state, self._data.restore),
        }
        for owner, method, wrapper in (
            (self._epochs, "run", self._run),
            (self._epochs, "setup_data", self._data.build_loaders),
            (self._epochs, "on_advance_start", self._start_epoch),
            (self._batches, "on_run_start", self._start_batches),
            (self._batches._results, "update_metrics", self._metrics.update),
            (self._batches, "on_advance_end", self._end_batch),
            (self._epochs, "on_advance_end", self._end_epoch),
        ):
            self.cleanup.enter_context(
                wrapped(owner, method, partial(self._unless_tuning, wrapper))
            )
        self.cleanup.callback(self._data.stop_validation_workers)

    def on_train_start(self, *_: Any) -> None:
        """`_run` has resumed already, because Lightning builds its loaders before this hook."""

    def on_validation_start(self, *_: Any) -> None:
        super().on_validation_start()
        self._data.has_validated |= self._validated

    def _unless_tuning(self, wrapper: Method, usual: Method, *arguments: Any) -> Any:
        """Stay out of the trial runs of `LearningRateFinder`, which set the callbacks aside."""
        return wrapper(usual, *arguments) if self in self.trainer.callbacks else usual(*arguments)

    def _run(self, run: Method) -> None:
        self._resume()
        run()
        if self._was_loaded and not self._has_begun:
            weight_callbacks.finish(self.trainer)

    def _apply_entries(self) -> None:
        self._random = RandomState().get()
        super()._apply_entries()

    def _set_progress(self, saved: State) -> None:
        entries.set_progress(self.trainer, saved)
        epochs = saved["epoch_progress"]["current"]
        self._mid_epoch_progress = saved if epochs["started"] > epochs["completed"] else None

    def _start_epoch(self, start: Method) -> None:
        self._begin()
        if self._mid_epoch_progress:
            stages = lightning.pytorch.loops.fit_loop.RestartStage
            self._epochs._restart_stage = stages.RESTARTED_MID_EPOCH
            # That skips `on_train_epoch_start`, which these two need as they save no state.
            for callback in self.trainer.callbacks:
                if isinstance(callback, ProgressBar | GradientAccumulationScheduler):
                    callback.on_train_epoch_start(self.trainer, self.trainer.lightning_module)
        elif self._random:
            self._data.return_to_epoch_end()
            self._restore_random()
        start()

    def _start_batches(self, start: Method, fetcher: Any) -> None:
        progress, self._mid_epoch_progress = self._mid_epoch_progress, None
        if progress and self._data.return_to_batch(start, fetcher):
            entries.set_progress(self.trainer, progress)  # The loop has just reset it.
            self._metrics.continue_epoch()
            self._restore_random()
        else:
            self._metrics.start_epoch()
            self._restore_random()
            self._data.start_epoch(start, fetcher)

    def _restore_random(self) -> None:
        if self._random:
            RandomState().set(self._random)
            self._random = None

    def _end_batch(self, end: Method, fetcher: Any) -> None:
        end(fetcher)
        is_last = self._batches._num_ready_batches_reached()
        if not is_last and self._finish_step() and self._batches.done:
            self._end()  # Save before Lightning ends this epoch early, as a longer run would not.

    def _end_epoch(self, end: Method) -> None:
        end()
        self._finish_step(ends_epoch=True)
