"""Saving and resuming one call of `Trainer.fit`, from public hooks.

A step is saved after its validation, its schedulers and any end of an epoch. The first public hook
after those starts the next batch or epoch. None can set the data position, so it is not saved.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from wdcp import Checkpointer
from wdcp.integrations.lightning import _entries as entries
from wdcp.integrations.lightning import _imported as imported
from wdcp.integrations.lightning import _weight_callbacks as weight_callbacks
from wdcp.integrations.lightning._entries import State
from wdcp.integrations.lightning._schedulers import Schedulers
from wdcp.integrations.lightning._structure import Structure, pruned
from wdcp.integrations.toolkit import numeric_metrics, split_options


@dataclass
class Entry:
    """An entry of the state. It keeps what a resume loads, so that `Fit` can apply it in order."""

    read: Callable[[], State]
    apply: Callable[[State], None]
    saved: State | None = None
    resumed: bool = False

    def state_dict(self) -> State:
        return self.read() if self.resumed else {}

    def load_state_dict(self, state: State) -> None:
        self.saved = state


@dataclass(eq=False, repr=False)
class Fit(Callback):  # type: ignore[misc]
    """The callback that `WdcpCheckpoint` adds to the trainer until `cleanup` is closed."""

    trainer: Trainer
    url: str | os.PathLike[str]
    skip: list[str]
    options: dict[str, Any]
    cleanup: ExitStack

    def open(self) -> None:
        """Open the run. If it holds an imported `.ckpt` file, make Lightning resume from that."""
        self._state: State = {}
        options = split_options(self.options)[0]
        self._checkpoints = Checkpointer(self.url, self._state, **options)
        self.cleanup.enter_context(self._checkpoints)
        saved = self._checkpoints.peek()
        self._has_own_steps = bool(saved and not imported.is_imported(saved.entries))
        if saved and not self._has_own_steps:
            undo = imported.hand_over(self.trainer, self._checkpoints, saved.entries, self.skip)
            self.cleanup.enter_context(undo)

    def attach(self) -> None:
        """Go first among the callbacks, so that a step is saved before another one changes it."""
        trainer = self.trainer
        self.cleanup.callback(setattr, trainer, "callbacks", trainer.callbacks)
        trainer.callbacks = [self, *trainer.callbacks]
        self._entries = {
            "layout": Entry(self._layout, partial(entries.set_modes, trainer)),
            "progress": Entry(
                lambda: entries.at_epoch_start(entries.progress(trainer)),
                lambda saved: entries.set_progress(trainer, entries.at_epoch_start(saved)),
            ),
            "extras": Entry(partial(entries.extras, trainer), partial(entries.set_extras, trainer)),
            "averaging": Entry(
                partial(weight_callbacks.averaging_state, trainer),
                partial(weight_callbacks.set_averaging_state, trainer),
            ),
            "pruning": Entry(
                partial(weight_callbacks.pruning_state, trainer),
                partial(weight_callbacks.set_pruning_state, trainer),
            ),
            "metrics": Entry(
                partial(entries.latest_metrics, trainer),
                partial(entries.set_latest_metrics, trainer),
            ),
            "data": Entry(dict, lambda saved: None),
            "stopped": Entry(
                lambda: {"should_stop": bool(trainer.should_stop)},
                partial(entries.set_stopped, trainer),
            ),
        }
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)  # Lightning is about to set one.
        self._validated = self._ended = self._just_stepped = False
        self._was_loaded = self._has_begun = False
        self._warned: set[str] = set()
        if trainer.ckpt_path and not self._has_own_steps:
            self._note_as_built()  # Lightning is about to load the optimizers and schedulers.

    def on_train_start(self, *_: Any) -> None:
        self._resume()

    def on_train_epoch_start(self, *_: Any) -> None:
        self._begin()
        self._finish_step(ends_epoch=True)

    def on_train_batch_start(self, *_: Any) -> None:
        self._finish_step()

    def on_validation_start(self, *_: Any) -> None:
        self._validated = not self.trainer.sanity_checking

    def on_train_end(self, *_: Any) -> None:
        self._begin()
        if self.trainer.global_step != self._counted:
            self._finish_step(ends_epoch=True)
        self._end()

    def _resume(self) -> None:
        self._schedulers, self._structure = Schedulers(self.trainer), Structure(self.trainer)
        self._state.update(entries.live(self.trainer) | self._entries)
        saved = self._checkpoints.peek("layout")
        if not saved or imported.is_imported(saved.entries):
            self._note_as_built()
        else:
            self._load(
                saved.entries, {} if "layout" in self.skip else saved.state.get("layout", {})
            )
        for entry in self._entries.values():
            entry.saved, entry.resumed = None, True
        self._counted, self._logged = self.trainer.global_step, dict(self.trainer.callback_metrics)
        # Lightning's own handler would end the loop before the step is saved.
        loop_options = split_options(self.options)[1]
        catches_sigterm = signal.SIGTERM in loop_options.get("signals", [signal.SIGTERM])
        if catches_sigterm and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler or signal.SIG_DFL)
        self._checkpoints.start_loop(**loop_options)

    def _load(self, names: tuple[str, ...], layout: State) -> None:
        """Repeat what callbacks had changed by the saved step, and then load that step."""
        skip = list(self.skip)
        for name in "averaging", "pruning":
            # These belong to the saved weights, and a save by an older wdcp lacks them.
            if _touches(skip, "model") or name not in names:
                skip.append(name)
        changes = layout.get("changes", {})
        if self._structure.lacks(changes) and "extras" not in skip:
            self._run_load_hooks()
            skip = [*skip, "extras"]
        self._structure.check_repeated(changes)
        if "model" not in skip:
            self._structure.prune_as(layout.get("pruned", []))
        self._state.update(entries.live(self.trainer))
        # A resume repeats fine-tuning by itself, unless the save is older or no optimizer loads.
        if "requires_grad" in layout or "optimizers" in skip:
            self._note_as_built()
            entries.repeat_fine_tuning(self.trainer, layout)
        if not _touches(skip, "schedulers"):
            self._state["schedulers"] = self._schedulers.to_load(layout.get("schedulers"))
        self._checkpoints.resume(skip)
        self._apply_entries()
        self._schedulers.note_rates()
        self._was_loaded = True

    def _note_as_built(self) -> None:
        """Take over the run's step, and load nothing.

        The first resume records the state as the script's. What changes later counts as the run's.
        """
        self._state.update(entries.live(self.trainer) | self._entries)
        saved = self._checkpoints.peek()
        self._checkpoints.resume([*(saved.entries if saved else ()), *self._state])

    def _run_load_hooks(self) -> None:
        """Run the `on_load_checkpoint` hooks before the load, so that they can change the model."""
        if saved := self._checkpoints.peek(["model", "progress", "extras"]):
            if "progress" not in self.skip:
                self._entries["progress"].apply(saved.state["progress"])
            weights = {"state_dict": saved.state["model"]}
            entries.set_extras(self.trainer, weights | saved.state["extras"])

    def _begin(self) -> None:
        """Finish the resume, now that the `on_train_start` hooks have made their changes."""
        if not self._has_begun:
            self._has_begun = True
            if self._was_loaded:
                weight_callbacks.continue_averaging(self.trainer)
            self._schedulers.install()
            self._structure.note_first_epoch()

    def _layout(self) -> State:
        """Return what no `state_dict` holds, and warn once of what a resume cannot repeat."""
        swapped = self._schedulers.swapped()
        structural = self._structure.problems(schedulers_swapped=swapped is not None)
        for problem in *self._schedulers.problems(), *structural:
            if problem not in self._warned and self.trainer.is_global_zero:
                self._warned.add(problem)
                entries.logger.warning("%s", problem)
        return entries.layout(self.trainer) | {
            "schedulers": swapped,
            "pruned": pruned(self.trainer),
            "changes": self._structure.changes(),
        }

    def _apply_entries(self) -> None:
        for entry in self._entries.values():
            if entry.saved is not None:
                entry.apply(entry.saved)

    def _finish_step(self, *, ends_epoch: bool = False) -> bool:
        """Count a step if an optimizer has stepped since the last call, and return whether so."""
        self._just_stepped = self.trainer.global_step != self._counted
        if self._just_stepped:
            save = self._validated or (ends_epoch and bool(self.options.get("keep_best")))
            self._counted, self._validated = self.trainer.global_step, False
            self._state.update(entries.live(self.trainer))
            self._checkpoints.step_done(self._new_metrics(), save=save)
        return self._just_stepped

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._checkpoints.end_loop(self._new_metrics(), changed=not self._just_stepped)

    def _new_metrics(self) -> dict[str, float]:
        """Return what was logged since the last call. An old score would mislead `keep_best`."""
        before, self._logged = self._logged, dict(self.trainer.callback_metrics)
        new = {name: one for name, one in self._logged.items() if one is not before.get(name)}
        return numeric_metrics(new)


def _touches(skip: list[str], entry: str) -> bool:
    """Return whether an entry, or something within it, is skipped."""
    return any(name.partition(".")[0] == entry for name in skip)
