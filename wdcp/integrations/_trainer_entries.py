"""What Transformers' `Trainer` keeps besides its model and optimizer, as plain values."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
from transformers.trainer_callback import ExportableState

from wdcp import Batches
from wdcp.errors import MismatchError
from wdcp.format import limits, tree

# The other fields of a `TrainerState` follow from the arguments, which may have changed.
_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)

logger = logging.getLogger("wdcp")


def trainer_state(trainer: Any) -> dict[str, Any]:
    """What trainer_state.json would hold, without the history, and alike on every rank."""
    callbacks = {
        name: [one.state() for one in alike] if len(alike) > 1 else alike[0].state()
        for name, alike in _stateful([*trainer.callback_handler.callbacks, trainer.control]).items()
    }
    leader = {"is_local_process_zero": True, "is_world_process_zero": True}
    return {**vars(trainer.state), **leader, "log_history": [], "stateful_callbacks": callbacks}


def load_trainer_state(trainer: Any, saved: Mapping[str, Any]) -> None:
    state = trainer.state
    vars(state).update({name: saved[name] for name in _PROGRESS if name in saved})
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


def metrics_at(step: int, history: list[dict[str, Any]]) -> dict[str, float]:
    """The numbers that were logged at this step, which is the latest."""
    first = len(history)
    while first and history[first - 1].get("step") == step:
        first -= 1
    numbers = {
        name: float(value)
        for entry in history[first:]
        for name, value in entry.items()
        if isinstance(value, Real) and name != "step" and _is_plain(name)
    }
    return dict(islice(numbers.items(), limits.MAX_METRICS))


def _is_plain(name: object) -> bool:
    return (
        type(name) is str and len(name) <= limits.MAX_NAME_LENGTH and tree.dotted((name,)) == name
    )


class History:
    """The log as JSON lines in an array with room to grow, so that a delta holds only new lines."""

    def __init__(self) -> None:
        self._array = np.zeros(4096, np.uint8)
        self._source: list[dict[str, Any]] = []
        self._entries = self._size = 0

    def pack(self, history: list[dict[str, Any]]) -> np.ndarray[Any, Any]:
        if history is not self._source or len(history) < self._entries:
            self._array[:] = self._entries = self._size = 0
        lines = (json.dumps(one, default=_as_json) + "\n" for one in history[self._entries :])
        new = np.frombuffer("".join(lines).encode(), np.uint8)
        while (end := self._size + new.size) > self._array.size:
            self._array = np.pad(self._array, (0, self._array.size))
        self._array[self._size : end] = new
        self._source, self._entries, self._size = history, len(history), end
        return self._array

    @staticmethod
    def unpack(array: np.ndarray[Any, Any]) -> list[dict[str, Any]]:
        return [json.loads(line) for line in array.tobytes().rstrip(b"\0").splitlines()]


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Data(Batches[Any]):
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
        # Only where the Trainer itself would, or turning wdcp on could change the run.
        inner = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for part in (loader, inner):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)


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
