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
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR, global_seed_generator

from wdcp.errors import MismatchError
from wdcp.integrations import _keras_updates
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.adapters.numpy.updates import ArrayOptimizer
from wdcp.training.save.flatten import is_stateful

_CARRIED = {
    keras.callbacks.EarlyStopping: ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.History: ("epoch", "history"),
}

logger = logging.getLogger("wdcp")


@dataclass
class Progress:
    """Where `fit` is to go on."""

    first_epoch: int
    epoch: int
    # Calls of the train function so far in that epoch.
    calls: int = 0
    logs: dict[str, Any] = field(default_factory=dict)
    finished: bool = False

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)


class _Entry:
    """A resume only hands it what was saved, since Keras has yet to create some variables."""

    saved: dict[str, Any]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.saved = saved

    def misfit(self) -> str | None:
        return None

    def restore(self) -> None:
        raise NotImplementedError


class _Variables(_Entry):
    """Matched by order, as in `set_weights`: paths depend on what else the process has built."""

    def __init__(
        self, find: Callable[[], Sequence[Any]], arrays: WeakValueDictionary[int, Any]
    ) -> None:
        self._find, self._arrays = find, arrays

    def state_dict(self) -> dict[str, Any]:
        variables = self._find()
        arrays = [np.asarray(variable.numpy()) for variable in variables]
        self._arrays.update(zip(map(id, variables), arrays, strict=True))
        return dict(zip(_distinct(one.path for one in variables), arrays, strict=True))

    def misfit(self) -> str | None:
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
    def __init__(self, optimizer: Any, arrays: WeakValueDictionary[int, Any]) -> None:
        super().__init__(lambda: optimizer.variables, arrays)
        self._optimizer = optimizer

    def specs(self, name_of: Callable[[Any], str | None]) -> Iterator[OptimizerSpec]:
        return _keras_updates.stepped(
            self._optimizer, lambda variable: name_of(self._arrays.get(id(variable)))
        )


class _Metrics(_Variables):
    """Other metrics are no reason to give up a run."""

    def misfit(self) -> None:
        return None

    def restore(self) -> None:
        if super().misfit():
            logger.warning("The metrics have changed, so their running values are not restored.")
        else:
            super().restore()


class _GlobalSeed(_Entry):
    """The generator behind unseeded `keras.random` calls. Making it early would change the run."""

    def state_dict(self) -> dict[str, Any]:
        generator = get_global_attribute(GLOBAL_SEED_GENERATOR)
        return {"state": generator.state.numpy()} if generator else {}

    def restore(self) -> None:
        if self.saved:
            global_seed_generator().state.assign(self.saved["state"])


class _Callbacks(_Entry):
    """Matched by class, so that a script may gain or lose a callback between two runs."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        kept = [one for one in callbacks if is_stateful(one) or _carried(one)]
        self._named = dict(zip(_distinct(type(one).__name__ for one in kept), kept, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: one.state_dict()
            if is_stateful(one)
            else {key: _without_tensors(getattr(one, key)) for key in _carried(one)}
            for name, one in self._named.items()
        }

    def restore(self) -> None:
        for name, one in self._named.items():
            if name in self.saved:
                load = one.load_state_dict if is_stateful(one) else vars(one).update
                load(deepcopy(self.saved[name]))  # It may be changed, and then restored again.


class State:
    def __init__(self, model: Any, callbacks: Sequence[Any], first_epoch: int) -> None:
        # Each variable's array in the save that is being made.
        arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.progress = Progress(first_epoch, first_epoch)
        self._optimizers = {
            name: one for name, one in vars(model).items() if isinstance(one, keras.Optimizer)
        }
        self._entries: dict[str, _Entry] = {
            "model": _Variables(lambda: model.weights, arrays),
            **{name: _Optimizer(one, arrays) for name, one in self._optimizers.items()},
            "seeds": _Variables(lambda: _seeds(model), arrays),
            "global_seed": _GlobalSeed(),
            "metrics": _Metrics(lambda: model.metrics_variables, arrays),
            "callbacks": _Callbacks(callbacks),
        }

    @property
    def entries(self) -> dict[str, Any]:
        return {**self._entries, "progress": self.progress}

    @property
    def is_accumulating(self) -> bool:
        return any(map(_keras_updates.is_accumulating, self._optimizers.values()))

    def restore(self) -> None:
        """Put what a resume has read into the live objects, if all of it fits."""
        misfits = {name: entry.misfit() for name, entry in self._entries.items()}
        if listed := "".join(f"\n  {name}: {why}" for name, why in misfits.items() if why):
            raise MismatchError(
                f"The checkpoint does not fit the model, so nothing was loaded:{listed}\n"
                "Build and compile the model as it was saved, or use a new run."
            )
        for entry in self._entries.values():
            entry.restore()

    def forget_saved(self) -> None:
        for entry in self._entries.values():
            entry.saved = {}


def _seeds(model: Any) -> list[Any]:
    weights = set(map(id, model.weights))
    return [one for one in model.variables if id(one) not in weights]


def _carried(callback: Any) -> tuple[str, ...]:
    return next((keys for kind, keys in _CARRIED.items() if isinstance(callback, kind)), ())


def _without_tensors(value: Any) -> Any:
    """A callback may have put a tensor into the logs, and so into the history."""
    return keras.tree.map_structure(
        lambda one: one.numpy() if hasattr(one, "numpy") else one, value
    )


def _distinct(names: Iterable[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"
