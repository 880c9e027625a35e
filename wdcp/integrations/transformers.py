"""Hugging Face's `Trainer`, saving to wdcp and resuming from it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_utils import has_length

from wdcp import Checkpointer, protect_workers
from wdcp.errors import MismatchError, UsageError
from wdcp.integrations import _trainer_entries as entries
from wdcp.integrations._patching import wrapped
from wdcp.integrations.toolkit import RandomState, split_options, unwrap
from wdcp.repository.url import Location
from wdcp.training.options import as_names

__all__ = ["train"]

# Callbacks cannot say where training starts, and none runs between an evaluation and the next
# batch. So these methods of the one trainer are wrapped, for as long as it trains.
_WRAPPED = (
    "set_initial_training_values",
    "_init_training_state",
    "_prepare_for_training",
    "_run_epoch",
    "get_resumed_dataloader",
    "_load_rng_state",
    "_evaluate",
    "_finalize_training",
)
_PLAIN_ENTRIES = ("trainer", "data", "log")
_ABSENT = object()


def train(
    trainer: Any,
    url: Location,
    *,
    skip: str | Iterable[str] = (),
    ignore_keys_for_eval: list[str] | None = None,
    **options: Any,
) -> Any:
    """Call this in place of `trainer.train()`, whose result it returns.

    It resumes from the run at `url` if that has a checkpoint, leaving out the entries in `skip`.
    The options are those of `Checkpointer` and `steps()`. See `docs/transformers.md`.
    """
    _check(trainer, options)
    options.setdefault("frozen", "trust" if _has_adapters(trainer.model) else "check")
    state: dict[str, Any] = {}
    options, loop_options = split_options(options)
    with Checkpointer(url, state, **options) as checkpoints, ExitStack() as undo:
        for method in ("get_train_dataloader", "get_eval_dataloader"):
            undo.enter_context(wrapped(trainer, method, _protected_loader))
        _Training(trainer, checkpoints, state, as_names(skip), undo, loop_options).attach()
        if ignore_keys_for_eval is None:
            return trainer.train()  # A subclass's may take no arguments.
        return trainer.train(ignore_keys_for_eval=ignore_keys_for_eval)


def _protected_loader(get_loader: Any, *arguments: Any, **options: Any) -> Any:
    return protect_workers(get_loader(*arguments, **options))


def _check(trainer: Any, options: dict[str, Any]) -> None:
    if not isinstance(trainer, Trainer):
        raise UsageError(f"Pass the Trainer first, not a {type(trainer).__name__}.")
    if trainer.is_deepspeed_enabled:
        raise UsageError(
            "wdcp cannot put together what DeepSpeed shards. Use DDP, or keep to the Trainer's "
            "own checkpoints."
        )
    if trainer.args.auto_find_batch_size:
        raise UsageError(
            "auto_find_batch_size may choose another size after a restart, which would move the "
            "data position. Set per_device_train_batch_size to the size that it finds."
        )
    if "resume_from_checkpoint" in options:
        raise UsageError(
            "train() resumes from its URL by itself. To start from a checkpoint folder, run "
            "`wdcp import FOLDER URL` once, and leave resume_from_checkpoint out."
        )
    if missing := [name for name in _WRAPPED if not hasattr(trainer, name)]:
        raise UsageError(
            f"This Trainer has no {missing[0]}(), which wdcp needs. Install transformers 5.27."
        )


def _has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _start_evaluation_workers(trainer: Any) -> None:
    """Starting them draws a seed, which only the run's first evaluation did."""
    logged = (name for entry in trainer.state.log_history for name in entry)
    if trainer.eval_dataset is not None and any(name.startswith("eval_") for name in logged):
        for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
            loader = trainer.get_eval_dataloader(name)
            iter(getattr(loader, "base_dataloader", loader))


class _Training:
    """One call of `train`. A method with a name from `_WRAPPED` gets the one that it replaces."""

    def __init__(
        self,
        trainer: Any,
        checkpoints: Checkpointer,
        state: dict[str, Any],
        skip: list[str],
        undo: ExitStack,
        loop_options: dict[str, Any],
    ) -> None:
        self._loop_options = loop_options
        self._trainer, self._checkpoints, self._state = trainer, checkpoints, state
        self._skip, self._undo = skip, undo
        self._history = entries.History()
        self._step: int | None = None
        self._evaluated_at: int | None = None
        self._resumed_random: dict[str, Any] = {}
        # The Trainer's way, for when there is no saved position or a subclass has its own.
        self._skip_batches: Callable[[Any, int], Any] | None = trainer.get_resumed_dataloader
        self._skips_its_own_way = (
            type(trainer).get_resumed_dataloader is not Trainer.get_resumed_dataloader
        )

    def attach(self) -> None:
        targets = [(self._trainer, name) for name in _WRAPPED]
        for owner, name in (*targets, (self._trainer.callback_handler, "on_train_begin")):
            self._replace(owner, name, partial(getattr(self, name), getattr(owner, name)))

    def set_initial_training_values(self, original: Any, args: Any, dataloader: Any) -> Any:
        self._loader = dataloader
        return original(args, dataloader)

    def _init_training_state(
        self, original: Any, max_steps: int, per_epoch: int, epochs: int, *rest: Any
    ) -> tuple[int, int]:
        """Return the first epoch and batch, for which the optimizer has to be made early."""
        original(max_steps, per_epoch, epochs, *rest)
        self._prepared = None
        model, self._loader = self._trainer._prepare_for_training(max_steps, self._loader, None)
        self._data = entries.Data(self._loader, self._trainer.args)
        self._step = self._resumed_step = self._resume(model)
        if self._step:
            self._restore(self._step, per_epoch)
        self._checkpoints.start_loop(**self._loop_options)
        return (epochs, 0) if self._is_finished() else (self._data.epoch, self._data.used)

    def _prepare_for_training(self, original: Any, *arguments: Any) -> Any:
        self._prepared = self._prepared or original(*arguments)
        return self._prepared

    def on_train_begin(self, original: Any, *arguments: Any, **options: Any) -> Any:
        if self._step is None:
            raise UsageError(
                f"{type(self._trainer).__name__} has a training loop of its own, where wdcp cannot "
                "save. Use wdcp.Checkpointer inside that loop."
            )
        control, trainer = original(*arguments, **options), self._trainer
        if log := self._state.get("log"):
            trainer._tr_loss += log["loss"]
            trainer._globalstep_last_logged, trainer.current_flos = log["logged_at"], log["flos"]
            # The mean loss that train() returns is over the steps of this call.
            trainer._total_loss_scalar -= log["loss"]
        if self._resumed_random:
            RandomState().set(self._resumed_random)
        return control

    def _run_epoch(self, original: Any, **arguments: Any) -> None:
        data, skipped = self._data, None
        if data.used:
            # The callbacks have begun this epoch a second time.
            RandomState().set(self._resumed_random)
            # Anything but None makes the Trainer count from the batch that it was given.
            arguments["resume_from_checkpoint"] = "wdcp"
            if self._skip_batches:
                skipped = self._skip_batches(self._loader, data.used)
        original(**arguments | {"train_dataloader": self._batches(skipped)})
        cut_short = not has_length(self._loader) or data.used < len(self._loader)
        is_last = self._trainer.control.should_training_stop
        if not (is_last and cut_short):
            data.seek(arguments["epoch"] + 1)
        if not is_last:
            self._finish_step()

    def get_resumed_dataloader(self, original: Any, batches: Any, count: int) -> Any:
        return batches

    def _load_rng_state(self, original: Any, checkpoint: str) -> None:
        pass

    def _evaluate(self, original: Any, *arguments: Any, **options: Any) -> Any:
        if self._step and options.get("skip_scheduler"):
            return {}  # This is `eval_on_start`, and the run started long ago.
        self._evaluated_at = self._trainer.state.global_step
        return original(*arguments, **options)

    def _finalize_training(self, original: Any, *arguments: Any) -> Any:
        """The last save comes first, since the Trainer may go on to load its best model."""
        if (step := self._trainer.state.global_step) > self._resumed_step:
            self._checkpoints.save(step, self._refresh(), exact=True)
        self._checkpoints.wait()
        return original(*arguments)

    def _batches(self, skipped: Iterable[Any] | None) -> Iterator[Any]:
        for batch in self._data.rest_of_epoch(skipped):
            yield batch
            self._finish_step()

    def _finish_step(self) -> None:
        """Once the Trainer wants more data, it has logged, evaluated and saved the last step."""
        step = self._trainer.state.global_step
        if step != self._step:
            self._step = step
            self._checkpoints.step_done(self._refresh(), save=step == self._evaluated_at)

    def _refresh(self) -> dict[str, float]:
        """Bring the plain entries up to date, and return this step's metrics."""
        trainer, history = self._trainer, self._trainer.state.log_history
        self._state["trainer"] = entries.trainer_state(trainer)
        self._state["data"] = self._data.state_dict()
        self._state["log"] = {
            "history": self._history.pack(history),
            "loss": trainer._tr_loss,
            "logged_at": trainer._globalstep_last_logged,
            "flos": trainer.current_flos,
        }
        return entries.metrics_at(trainer.state.global_step, history)

    def _resume(self, model: Any) -> int:
        trainer, state = self._trainer, self._state
        state["model"] = model
        state["optimizer"] = unwrap(trainer.optimizer)
        state["scheduler"] = unwrap(trainer.lr_scheduler)
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
        # Plain entries arrive if they were saved, but can be skipped only if they are known.
        state.update({name: None for name in _PLAIN_ENTRIES if name in self._skip})
        try:
            return self._checkpoints.resume(self._skip)
        except MismatchError:
            # An import of PEFT's checkpoint folder has adapters in place of the model.
            if _has_adapters(trainer.model):
                with suppress(MismatchError):
                    step = self._checkpoints.resume([*self._skip, "model"])
            if "adapter" not in state:
                raise
        entries.load_adapter(trainer.model, state.pop("adapter"))
        return step

    def _restore(self, step: int, per_epoch: int) -> None:
        trainer, state, data = self._trainer, self._state, self._data
        self._resumed_random = RandomState().get()
        entries.load_trainer_state(trainer, state.get("trainer") or {"global_step": step})
        if trainer.state.global_step != step:
            raise MismatchError(
                f"Step {step} holds the Trainer's step {trainer.state.global_step}. Import its "
                "folder into a new run, without --step."
            )
        if log := state.get("log"):
            trainer.state.log_history = entries.History.unpack(log["history"])
            log["loss"] = log["loss"].item()
        if state.get("data"):
            data.load_state_dict(state["data"])
            if not self._skips_its_own_way:
                self._skip_batches = None
        else:
            epoch, steps = divmod(step, per_epoch)
            data.seek(epoch, steps * trainer.args.gradient_accumulation_steps)
        if trainer.args.ignore_data_skip:
            data.seek(data.epoch)
        if trainer.args.dataloader_persistent_workers:
            _start_evaluation_workers(trainer)

    def _is_finished(self) -> bool:
        state = self._trainer.state
        return state.global_step >= state.max_steps or any(
            one.early_stopping_patience_counter >= max(one.early_stopping_patience, 1)
            for one in self._trainer.callback_handler.callbacks
            if isinstance(one, EarlyStoppingCallback)
        )

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        if (before := vars(owner).get(name, _ABSENT)) is _ABSENT:
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, before)
        setattr(owner, name, value)
