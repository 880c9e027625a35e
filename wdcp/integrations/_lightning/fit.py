"""One call of `Trainer.fit`: where in Lightning's loops it saves, and how it gets back there.

A step is saved once all that follows from it is done: its validation and schedulers, and for an
epoch's last step the epoch's end. So a resume starts either an epoch or a batch, and never has to
finish anything. No hook runs at those two points, which is why the loops' methods are wrapped.
"""

import logging
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.loops.fit_loop import RestartStage

from wdcp import Checkpointer
from wdcp.integrations._lightning import entries
from wdcp.integrations._lightning.data import Data
from wdcp.integrations._lightning.metrics import Metrics
from wdcp.integrations._patching import wrapped
from wdcp.integrations.toolkit import RandomState, split_options
from wdcp.repository.url import Location

logger = logging.getLogger("wdcp")

Method = Callable[..., Any]


@dataclass
class Entry:
    """Holds on to what was saved, so that it can be put back at the right moment."""

    read: Callable[[], dict[str, Any]] = dict
    saved: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.read()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state


class Fit:
    def __init__(self, trainer: Trainer, url: Location, options: Mapping[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._epochs, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._data, self._metrics = Data(trainer), Metrics(trainer)
        self._readers: dict[str, Callable[[], dict[str, Any]]] = {
            "layout": partial(entries.layout, trainer),
            "progress": partial(entries.progress, trainer),
            "extras": partial(entries.extras, trainer),
            "metrics": self._metrics.state,
            "data": self._data.state,
            "stopped": lambda: {"should_stop": bool(trainer.should_stop)},
        }
        self._entries = {name: Entry() for name in self._readers}
        self._state = entries.live(trainer) | self._entries
        options, self._loop_options = split_options(options)
        self._checkpoints = Checkpointer(url, self._state, **options)
        self._counted = trainer.global_step
        self._validated = self._ended = self._mid_epoch = self._just_stepped = False
        # What to return to, from the resume until the loop is back where it was.
        self._random: dict[str, Any] | None = None
        self._progress: dict[str, Any] | None = None

    def run(self, loop: Method, skip: list[str]) -> None:
        with self._checkpoints, ExitStack() as stack:
            for owner, method, wrapper in (
                (self._epochs, "setup_data", self._data.build),
                (self._epochs, "on_advance_start", self._start_epoch),
                (self._batches, "on_run_start", self._start_batches),
                (self._batches._results, "update_metrics", self._metrics.update),
                (self._batches.val_loop, "run", self._validate),
                (self._batches, "on_advance_end", self._end_batch),
                (self._epochs, "on_advance_end", self._end_epoch),
                (self._epochs, "on_run_end", self._end_training),
            ):
                stack.enter_context(wrapped(owner, method, wrapper))
            stack.callback(self._data.close)
            if self._resume(skip):
                self._restore()
            for name, entry in self._entries.items():
                entry.read, entry.saved = self._readers[name], None
            self._take_sigterm()
            self._checkpoints.start_loop(**self._loop_options)
            loop()

    def _resume(self, skip: list[str]) -> int:
        # Fine-tuning adds parameter groups as it goes, and a new optimizer lacks them.
        if "layout" not in skip and (preview := self._checkpoints.peek("layout")):
            entries.add_groups(self._trainer, preview.state.get("layout", {}))
        return self._checkpoints.resume(skip)

    def _restore(self) -> None:
        trainer = self._trainer
        saved = {name: one.saved for name, one in self._entries.items() if one.saved is not None}
        self._random, self._progress = RandomState().get(), saved.get("progress")
        for name, restore in (
            ("layout", partial(entries.set_modes, trainer)),
            ("progress", partial(entries.set_progress, trainer)),
            ("extras", partial(entries.set_extras, trainer)),
            ("metrics", self._metrics.restore),
            ("data", self._data.restore),
        ):
            if name in saved:
                restore(saved[name])
        epochs = self._epochs.epoch_progress.current
        self._counted, self._mid_epoch = trainer.global_step, epochs.started > epochs.completed
        if saved.get("stopped", {}).get("should_stop"):
            trainer.should_stop = True
            logger.warning('This run was stopped early. To train on, pass skip="stopped".')

    def _take_sigterm(self) -> None:
        """Lightning's handler would end the loop before the step is saved."""
        before = self._trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        ours = signal.SIGTERM in self._options.get("signals", [signal.SIGTERM])
        if ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)

    def _start_epoch(self, start: Method) -> None:
        if self._mid_epoch:
            self._epochs._restart_stage = RestartStage.RESTARTED_MID_EPOCH
            # That skips the epoch's first hooks, but these two keep no state to restore.
            for callback in self._trainer.callbacks:
                if isinstance(callback, ProgressBar | GradientAccumulationScheduler):
                    callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
        elif self._random:
            self._data.return_to_epoch_end()
            self._return_to_random()
        start()

    def _start_batches(self, start: Method, fetcher: Any) -> None:
        if self._mid_epoch and self._progress and self._data.return_to_batch(start, fetcher):
            entries.set_progress(self._trainer, self._progress)  # The loop has just reset it.
            self._metrics.continue_epoch()
            self._return_to_random()
        else:
            self._metrics.start_epoch()
            self._return_to_random()
            self._data.start_epoch(start, fetcher)
        self._mid_epoch = False

    def _return_to_random(self) -> None:
        if self._random:
            RandomState().set(self._random)
            self._random = None

    def _validate(self, validate: Method) -> Any:
        self._validated = self._data.has_validated = True
        return validate()

    def _end_batch(self, end: Method, fetcher: Any) -> None:
        end(fetcher)
        if not self._batches._num_ready_batches_reached():
            stepped = self._finish_step()
            if stepped and self._batches.done:
                # Lightning is about to end this epoch early. A longer run would go on with it.
                self._end()

    def _end_epoch(self, end: Method) -> None:
        end()
        self._finish_step(save=bool(self._options.get("keep_best")))

    def _end_training(self, end: Method) -> None:
        self._end()
        end()

    def _finish_step(self, *, save: bool = False) -> bool:
        self._just_stepped = self._trainer.global_step != self._counted
        if not self._just_stepped:
            return False
        save, self._validated = save or self._validated, False
        self._counted = self._trainer.global_step
        self._state.update(entries.live(self._trainer))
        self._checkpoints.step_done(self._metrics.fresh(), save=save)
        return True

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._checkpoints.end_loop(self._metrics.fresh(), changed=not self._just_stepped)
