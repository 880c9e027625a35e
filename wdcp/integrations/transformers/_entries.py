"""The parts of Transformers' `Trainer` that are saved as entries of the state."""

import json
import logging
import os
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import numpy as np
from transformers.trainer_callback import ExportableState

from wdcp import MismatchError
from wdcp.integrations._patching import missing
from wdcp.integrations.toolkit import numeric_metrics, unwrap

# These fields of a `TrainerState` are restored. The others follow from today's arguments.
_PROGRESS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history")
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
# The Trainer's running totals. It has no public way to read or set them.
_LOSS_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")
_WORK_TOTALS = ("_initial_global_step", "_initial_num_input_tokens_seen", "current_flos")

logger = logging.getLogger("wdcp")


def warn_if_missing(names: list[str], consequence: str) -> None:
    if names:
        logger.warning("This version of the Trainer has no %s. %s", ", ".join(names), consequence)


def live(trainer: Any) -> dict[str, Any]:
    """Return the objects that training changes. The model keeps the wrapper that distributes it."""
    model, scheduler = trainer.model_wrapped, unwrap(trainer.lr_scheduler)
    if trainer.is_deepspeed_enabled:
        # The engine holds the optimizer and the loss scaler, but usually not the scheduler.
        objects = {"engine": model}
        return objects if scheduler is model.lr_scheduler else objects | {"scheduler": scheduler}
    objects = {"model": model, "optimizer": unwrap(trainer.optimizer), "scheduler": scheduler}
    scaler = trainer.accelerator.scaler
    return objects if scaler is None else objects | {"scaler": scaler}


def trainer_state(trainer: Any) -> dict[str, Any]:
    """Return what trainer_state.json would hold, without the history, the same on every rank."""
    callbacks = {
        name: [one.state() for one in alike] if len(alike) > 1 else alike[0].state()
        for name, alike in _stateful([*trainer.callback_handler.callbacks, trainer.control]).items()
    }
    leader = {"is_local_process_zero": True, "is_world_process_zero": True}
    return {**vars(trainer.state), **leader, "log_history": [], "stateful_callbacks": callbacks}


def load_trainer_state(trainer: Any, saved: Mapping[str, Any] | None, step: int) -> None:
    state, saved = trainer.state, saved or {"global_step": step}
    vars(state).update({name: saved[name] for name in _PROGRESS + _BEST if name in saved})
    if state.global_step != step:
        raise MismatchError(
            f"Step {step} holds the Trainer's step {state.global_step}. Import its folder into a "
            "new run, without --step."
        )
    if (best := state.best_model_checkpoint) and not os.path.isdir(best):
        logger.warning("The Trainer's best checkpoint, %s, is gone.", best)
        state.best_model_checkpoint = None
    callbacks = saved.get("stateful_callbacks") or {}
    for name, alike in _stateful(trainer.callback_handler.callbacks).items():
        states = callbacks.get(name, [])
        # The Trainer appends to such a list at each of its saves.
        states = states[-len(alike) :] if isinstance(states, list) else [states]
        for callback, one in zip(alike, states, strict=False):
            for attribute, value in one.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _stateful(callbacks: Iterable[Any]) -> dict[str, list[Any]]:
    by_class = defaultdict(list)
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            by_class[type(callback).__name__].append(callback)
    return by_class


class Log:
    """The `log` entry: the Trainer's log history, and its totals since the last line.

    The history is JSON lines in an array with room to grow, so that a delta holds only new lines.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._array = trainer, np.zeros(4096, np.uint8)
        self._source: list[dict[str, Any]] = []
        self._lines = self._size = 0
        warn_if_missing(
            absent := missing(trainer, *_LOSS_TOTALS, *_WORK_TOTALS),
            "Training is not affected, but after a resume the first logged loss, the mean loss, "
            "the speeds and the count of operations will be wrong.",
        )
        self._has_totals = not absent

    def entry(self) -> dict[str, Any]:
        trainer = self._trainer
        entry: dict[str, Any] = {"history": self._pack(trainer.state.log_history)}
        if self._has_totals:
            entry["loss"], entry["logged_at"] = trainer._tr_loss, trainer._globalstep_last_logged
            entry["flos"] = trainer.current_flos
        return entry

    def load(self, saved: Mapping[str, Any]) -> None:
        trainer, state = self._trainer, self._trainer.state
        if "history" in saved:
            lines = saved["history"].tobytes().rstrip(b"\0").splitlines()
            state.log_history = [json.loads(line) for line in lines]
        if self._has_totals:
            trainer._tr_loss += (loss := float(saved.get("loss", 0)))
            trainer._globalstep_last_logged = saved.get("logged_at", state.global_step)
            trainer.current_flos = saved.get("flos", 0)
            # The mean loss and the speeds that `train()` returns cover only this call's steps.
            trainer._total_loss_scalar -= loss
            trainer._initial_global_step = state.global_step
            trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen

    def metrics(self) -> dict[str, float]:
        """Return the numbers that were logged at the latest step."""
        step, lines = self._trainer.state.global_step, reversed(self._trainer.state.log_history)
        logged = ChainMap(*takewhile(lambda one: one.get("step") == step, lines))
        return numeric_metrics({name: logged[name] for name in logged if name != "step"})

    def _pack(self, history: list[dict[str, Any]]) -> np.ndarray[Any, Any]:
        if history is not self._source or len(history) < self._lines:
            self._array[:] = self._lines = self._size = 0
        lines = (json.dumps(one, default=_as_json) + "\n" for one in history[self._lines :])
        new = np.frombuffer("".join(lines).encode(), np.uint8)
        while (end := self._size + new.size) > self._array.size:
            self._array = np.pad(self._array, (0, self._array.size))
        self._array[self._size : end] = new
        self._source, self._lines, self._size = history, len(history), end
        return self._array


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def load_adapter(model: Any, saved: Mapping[str, Any]) -> None:
    """Load the weights of a PEFT checkpoint folder, which go by names of PEFT's own."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    def shapes(weights: Mapping[str, Any]) -> dict[str, list[int]]:
        return {key.removeprefix("base_model.model."): [*one.shape] for key, one in weights.items()}

    active = model.active_adapters
    name = (active() if callable(active) else active)[0]
    live = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    found = shapes(saved)
    differing = [key for key, shape in shapes(live).items() if found.get(key) != shape]
    if differing := differing or set_peft_model_state_dict(model, saved, name).unexpected_keys:
        raise MismatchError(
            f"The imported adapter does not fit the model's, as at {differing[0]}. Build the "
            "adapter with the configuration that it was trained with."
        )
