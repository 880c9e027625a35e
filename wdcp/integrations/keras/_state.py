"""A Keras model, its optimizers and the other callbacks, as a state of NumPy arrays."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy as np

from wdcp import MismatchError
from wdcp.integrations._patching import missing
from wdcp.integrations.keras import _updates
from wdcp.integrations.toolkit import ArrayOptimizer

# The attributes that are saved for Keras's own callbacks, which have no `state_dict`.
_ATTRIBUTES = {
    keras.callbacks.EarlyStopping: ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.History: ("epoch", "history"),
}
_SEED_NAMES = "GLOBAL_SEED_GENERATOR", "global_seed_generator", "global_state.get_global_attribute"

logger = logging.getLogger("wdcp")


@dataclass
class Progress:
    """How far `fit` has come."""

    first_epoch: int = 0
    epoch: int = 0
    # Calls of the train function so far in that epoch.
    calls: int = 0
    logs: dict[str, Any] = field(default_factory=dict)
    finished: bool = False

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)


class _Entry:
    """Keeps what a resume has read until `restore`, since Keras creates some variables late."""

    saved: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.saved = saved

    def mismatch(self) -> str | None:
        return None

    def restore(self) -> None:
        """Put the saved values into the live objects."""


class _Variables(_Entry):
    """Variables, matched by order, since their paths depend on what else the process has built."""

    def __init__(
        self, find: Callable[[], Sequence[Any]], arrays: WeakValueDictionary[int, Any]
    ) -> None:
        self._find, self._arrays = find, arrays

    def state_dict(self) -> dict[str, Any]:
        variables = self._find()
        arrays = [np.asarray(variable.numpy()) for variable in variables]
        self._arrays.update(zip(map(id, variables), arrays, strict=True))
        return dict(zip(_distinct(one.path for one in variables), arrays, strict=True))

    def mismatch(self) -> str | None:
        variables = self._find()
        if len(variables) != len(self.saved):
            return f"saved with {len(self.saved)} variables, but now has {len(variables)}"
        for variable, (name, array) in zip(variables, self.saved.items(), strict=True):
            was, now = (f"{one.dtype} of shape {list(one.shape)}" for one in (array, variable))
            if was != now:
                return f"{name} was saved as {was}, but is now {now}"
        return None

    def restore(self) -> None:
        for variable, array in zip(self._find(), self.saved.values(), strict=True):
            variable.assign(array)


class _Optimizer(_Variables, ArrayOptimizer):
    def __init__(self, optimizer: Any, model: Any, arrays: WeakValueDictionary[int, Any]) -> None:
        super().__init__(lambda: optimizer.variables, arrays)
        self._optimizer, self._model = optimizer, model

    def trained(self) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any]]]:
        for weight, variables, settings in _updates.trained(self._optimizer, self._model.weights):
            state = {key: self._arrays.get(id(one)) for key, one in variables.items()}
            yield self._arrays.get(id(weight)), state, settings


class _GlobalSeed(_Entry):
    """The generator behind unseeded `keras.random` calls. Making it early would change the run."""

    def state_dict(self) -> dict[str, Any]:
        module = keras.src.random.seed_generator
        generator = module.global_state.get_global_attribute(module.GLOBAL_SEED_GENERATOR)
        return {"state": generator.state.numpy()} if generator else {}

    def restore(self) -> None:
        if self.saved:
            generator = keras.src.random.seed_generator.global_seed_generator()
            generator.state.assign(self.saved["state"])


class _Callbacks(_Entry):
    """The other callbacks, matched by class, so that a script may add or drop one."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        kept = [one for one in callbacks if _is_stateful(one) or _attributes(one)]
        self._named = dict(zip(_distinct(type(one).__name__ for one in kept), kept, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: one.state_dict()
            if _is_stateful(one)
            else {key: _without_tensors(getattr(one, key)) for key in _attributes(one)}
            for name, one in self._named.items()
        }

    def restore(self) -> None:
        for name, one in self._named.items():
            if name in self.saved:
                load = one.load_state_dict if _is_stateful(one) else vars(one).update
                load(deepcopy(self.saved[name]))  # It may be changed, and then restored again.


class State:
    """The entries that are saved for one `fit`."""

    def __init__(self, model: Any, callbacks: Sequence[Any]) -> None:
        for_seed = missing(keras, *(f"src.random.seed_generator.{name}" for name in _SEED_NAMES))
        self.losses = {"unseeded keras.random calls give other numbers after a resume": for_seed}
        # Each variable's array in the save that is being made.
        arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.progress, self._callbacks = Progress(), callbacks
        self._optimizers = {
            name: one for name, one in vars(model).items() if isinstance(one, keras.Optimizer)
        }
        self._entries: dict[str, _Entry] = {
            "model": _Variables(lambda: model.weights, arrays),
            **{name: _Optimizer(one, model, arrays) for name, one in self._optimizers.items()},
            "seeds": _Variables(lambda: _seeds(model), arrays),
            "global_seed": _Entry() if for_seed else _GlobalSeed(),
            "metrics": _Variables(lambda: model.metrics_variables, arrays),
            "callbacks": _Callbacks(callbacks),
        }
        self.entries = {**self._entries, "progress": self.progress}

    @property
    def is_accumulating(self) -> bool:
        return any(map(_updates.is_accumulating, self._optimizers.values()))

    @property
    def stopped_early(self) -> bool:
        kind = keras.callbacks.EarlyStopping
        return any(isinstance(one, kind) and one.stopped_epoch for one in self._callbacks)

    def restore(self) -> None:
        """Put what a resume has read into the live objects, if all of it fits."""
        mismatches = {name: entry.mismatch() for name, entry in self._entries.items()}
        # A run still resumes if its metrics have changed.
        skipped = "metrics" if mismatches.pop("metrics") else None
        if listed := "".join(f"\n  {name}: {why}" for name, why in mismatches.items() if why):
            raise MismatchError(
                f"The checkpoint does not fit the model, so nothing was loaded:{listed}\n"
                "Build and compile the model as it was saved, or use a new run."
            )
        for name, entry in self._entries.items():
            if name == skipped:
                logger.warning("The metrics have changed, so their running values start anew.")
            else:
                entry.restore()

    def forget_saved(self) -> None:
        for entry in self._entries.values():
            entry.saved = {}


def _seeds(model: Any) -> list[Any]:
    weights = set(map(id, model.weights))
    return [one for one in model.variables if id(one) not in weights]


def _is_stateful(callback: Any) -> bool:
    return not missing(callback, "state_dict", "load_state_dict")


def _attributes(callback: Any) -> tuple[str, ...]:
    return next((keys for kind, keys in _ATTRIBUTES.items() if isinstance(callback, kind)), ())


def _without_tensors(value: Any) -> Any:
    """Convert to arrays any tensors that a callback has put into the logs, and so the history."""
    return keras.tree.map_structure(
        lambda one: one.numpy() if hasattr(one, "numpy") else one, value
    )


def _distinct(names: Iterable[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"
