"""Saving and resuming a `Trainer` through public callbacks, and exactly through a private hook."""

import inspect
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_utils import has_length

from wdcp import Batches, Checkpointer, MismatchError, UsageError
from wdcp.integrations._patching import missing, wrapped
from wdcp.integrations.toolkit import RandomState
from wdcp.integrations.transformers import _entries as entries
from wdcp.integrations.transformers import _trl as trl

_OWN_LOOP = "{} has a training loop of its own, where wdcp cannot save. Use a Checkpointer there."
# The arguments of `_run_epoch` that say where to start, and those that say what to read.
_START_ARGUMENTS = ("epoch", "epochs_trained", "steps_trained_in_current_epoch")
_ARGUMENTS = (*_START_ARGUMENTS, "train_dataloader", "resume_from_checkpoint")


class AlreadyFinishedError(Exception):
    """Leaves `Trainer.train()`, which no callback can stop before it has trained one step."""


@dataclass(eq=False, repr=False)
class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Saves and resumes everything but the data position, which callbacks cannot set."""

    _trainer: Any
    _checkpoints: Checkpointer
    _state: dict[str, Any]
    _skip: list[str]
    _loop_options: dict[str, Any]
    _undo: ExitStack  # It is closed when `train()` returns.
    _evaluated_at: int | None = None
    _has_ended: bool = False

    def on_train_begin(self, args: Any, *_: Any, **objects: Any) -> None:
        trainer = self._trainer
        if objects["train_dataloader"] is None:
            raise UsageError(_OWN_LOOP.format(type(trainer).__name__))
        self._log, self._step = entries.Log(trainer), self._resume()
        self._until_first_epoch = self._undo.enter_context(ExitStack())
        if self._step:
            # The unbroken run began only once, so undo what beginning again draws or evaluates.
            self._until_first_epoch.enter_context(RandomState().preserved())
            self._until_first_epoch.callback(setattr, args, "eval_on_start", args.eval_on_start)
            args.eval_on_start = False
            entries.load_trainer_state(trainer, self._state.get("trainer"), self._step)
            self._log.load(self._state.get("log") or {})
        # A position that is not kept up to date must not be saved again.
        self._saved_position = self._state.pop("data", None)
        self._was_finished = _is_finished(trainer)
        self._checkpoints.start_loop(**self._loop_options)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._until_first_epoch.close()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._was_finished:
            raise AlreadyFinishedError
        # This is later than `on_step_end`, which comes before a step's logging and evaluation.
        self._finish_step()

    def on_evaluate(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._evaluated_at = state.global_step

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        # The Trainer logs this summary before it loads its best weights in place of the last.
        if logs.keys() >= {"train_loss", "train_runtime", "total_flos"}:
            self._end()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end()

    def _resume(self) -> int:
        trainer, state, skip = self._trainer, self._state, self._skip
        state.update(entries.live(trainer))
        # Plain entries are loaded if they were saved, but can be skipped only if they are known.
        state.update({name: None for name in ("trainer", "data", "log") if name in skip})
        state.update(further := trl.entries(trainer))
        saved = self._checkpoints.peek()
        if not saved:
            return self._checkpoints.resume(skip)
        # An import, or a save by an older wdcp, lacks TRL's entries.
        left_out = further.keys() - saved.entries
        if affecting := sorted(left_out - {"metrics", *skip}):
            entries.logger.warning(
                "Step %d was saved without TRL's %s, so the run may go on differently.",
                *(saved.step, ", ".join(affecting)),
            )
        # Rollouts belong to the batches at the saved data position.
        if "rollouts" in further and ("data" in skip or trainer.args.ignore_data_skip):
            left_out.add("rollouts")
        # An import of PEFT's checkpoint folder has adapters in place of the model.
        has_adapter = entries.has_adapters(trainer.model) and "adapter" in saved.entries
        if not has_adapter or "model" in (*saved.entries, *skip):
            return self._checkpoints.resume([*skip, *left_out])
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise MismatchError(
                "An imported adapter cannot be loaded into a sharded model. Load it with "
                "PeftModel.from_pretrained before you make the Trainer, and use a new run."
            )
        step = self._checkpoints.resume([*skip, *left_out, "model"])
        if "adapter" in state:
            entries.load_adapter(trainer.model, state.pop("adapter"))
        return step

    def _finish_step(self) -> None:
        """Tell the checkpointer that the Trainer's latest step is done, unless it knows."""
        if (step := self._trainer.state.global_step) != self._step:
            self._step = step
            self._checkpoints.step_done(self._refresh(), save=step == self._evaluated_at)

    def _end(self) -> None:
        """Make the last step durable. If it was counted earlier, it may have changed since."""
        if not self._has_ended:
            self._has_ended, was_counted = True, self._trainer.state.global_step == self._step
            self._finish_step()
            self._checkpoints.end_loop(self._refresh(), changed=was_counted)

    def _refresh(self) -> dict[str, float]:
        """Bring the plain entries up to date, and return this step's metrics."""
        self._state.update(trainer=entries.trainer_state(self._trainer), log=self._log.entry())
        return self._log.metrics()


def _is_finished(trainer: Any) -> bool:
    return trainer.state.global_step >= trainer.state.max_steps or any(
        one.early_stopping_patience_counter >= max(one.early_stopping_patience, 1)
        for one in trainer.callback_handler.callbacks
        if isinstance(one, EarlyStoppingCallback)
    )


class ExactCallback(CheckpointCallback):
    """Adds the data position, by wrapping the Trainer's private `_run_epoch`."""

    _has_run_epoch = False

    def on_train_begin(self, args: Any, *rest: Any, **objects: Any) -> None:
        super().on_train_begin(args, *rest, **objects)
        self._undo.enter_context(wrapped(self._trainer, "_run_epoch", self._run_epoch))
        self._resumed_random, self._loader = RandomState().get(), objects["train_dataloader"]
        self._data = data = _Position(self._loader, args)
        if self._saved_position:
            data.load_state_dict(self._saved_position)
        else:
            accumulation = args.gradient_accumulation_steps
            length = len(self._loader) if has_length(self._loader) else 0
            per_epoch = math.ceil(length / accumulation) or self._trainer.state.max_steps
            data.seek(self._step // per_epoch, self._step % per_epoch * accumulation)
        if args.ignore_data_skip:
            data.seek(data.epoch)
        if args.dataloader_persistent_workers:
            _start_evaluation_workers(self._trainer)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._has_run_epoch:
            raise UsageError(_OWN_LOOP.format(type(self._trainer).__name__))

    def _run_epoch(self, original: Any, **arguments: Any) -> None:
        """Run the rest of our current epoch. The Trainer's own count always starts from 0."""
        trainer, data, self._has_run_epoch = self._trainer, self._data, True
        if self._was_finished or data.epoch >= trainer.state.num_train_epochs:
            trainer.control.should_training_stop = True
            return
        arguments.update(epoch=data.epoch, epochs_trained=data.epoch)
        arguments.update(train_dataloader=self._batches(), steps_trained_in_current_epoch=data.used)
        if data.used:
            # The callbacks have begun this epoch a second time.
            RandomState().set(self._resumed_random)
            # Given any path, the Trainer counts from that batch. This one has nothing to load.
            arguments["resume_from_checkpoint"] = os.devnull
        with wrapped(trainer, "get_resumed_dataloader", self._skip_batches):
            original(**arguments)
        cut_short = not has_length(self._loader) or data.used < len(self._loader)
        if not (trainer.control.should_training_stop and cut_short):
            data.seek(data.epoch + 1)
        if trainer.control.should_training_stop or data.epoch >= trainer.state.num_train_epochs:
            trainer.control.should_training_stop = True
            self._end()
        else:
            self._finish_step()

    def _skip_batches(self, original: Any, batches: Iterator[Any], count: int) -> Iterator[Any]:
        """Let the Trainer skip if no position was saved, or if a subclass has its own way."""
        is_default = type(self._trainer).get_resumed_dataloader is Trainer.get_resumed_dataloader
        if self._saved_position and is_default:
            return batches
        return self._batches(original(self._loader, count))

    def _batches(self, skipped: Iterable[Any] | None = None) -> Iterator[Any]:
        for batch in self._data.rest_of_epoch(skipped):
            yield batch
            # Once the Trainer wants more data, it has logged, evaluated and saved its last step.
            self._finish_step()

    def _refresh(self) -> dict[str, float]:
        self._state["data"] = self._data.state_dict()
        return super()._refresh()


def choose() -> type[CheckpointCallback]:
    """Return `ExactCallback` if the Trainer has all that it wraps. Otherwise warn, and do less."""
    if not (absent := missing(Trainer, "_run_epoch", "get_resumed_dataloader")):
        known = inspect.signature(Trainer._run_epoch).parameters
        absent = [f"_run_epoch({name}=)" for name in _ARGUMENTS if name not in known]
    entries.warn_if_missing(
        absent,
        "Weights, optimizer, scheduler and step still resume, but the data starts again from its "
        "first epoch, and a run that was already finished does not load its best model.",
    )
    return CheckpointCallback if absent else ExactCallback


class _Position(Batches[Any]):
    """The position in the training data, where the Trainer says when an epoch ends."""

    def __init__(self, loader: Iterable[Any], arguments: Any) -> None:
        super().__init__(loader)
        self._rank = arguments.process_index
        self._batching = {
            "batch size": arguments.train_batch_size,
            "gradient accumulation": arguments.gradient_accumulation_steps,
            "number of processes": arguments.world_size,
        }

    def state_dict(self) -> dict[str, Any]:
        # The rank marks this entry as each rank's own, even where their seeds are equal.
        return {**super().state_dict(), "batching": self._batching, "rank": self._rank}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, now in self._batching.items():
            if (then := state["batching"][name]) != now:
                raise MismatchError(
                    f"The {name} was {then} and is now {now}, so the saved data position does not "
                    'apply. Change it back, or pass skip="data" to go on from the count of steps.'
                )
        super().load_state_dict(state)

    def set_loader_epoch(self, loader: Any, epoch: int) -> None:
        # Set it only where the Trainer would, so that using wdcp does not change the run.
        inner = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for part in (loader, inner):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)


def _start_evaluation_workers(trainer: Any) -> None:
    """Start persistent workers early. That draws a seed, which only the first evaluation did."""
    logged = (name for entry in trainer.state.log_history for name in entry)
    if trainer.eval_dataset is not None and any(name.startswith("eval_") for name in logged):
        for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
            loader = trainer.get_eval_dataloader(name)
            iter(getattr(loader, "base_dataloader", loader))
