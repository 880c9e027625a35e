"""Describes Keras's optimizers to the codec's predictors, using private names of both."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import keras
import numpy as np

from wdcp.codec.hints import Hints
from wdcp.integrations._patching import missing
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.adapters.numpy.updates import ArrayOptimizer


class DescribedOptimizer(ArrayOptimizer):
    """An entry for `_optimizer`. `_arrays` maps each variable's id to its array in this save."""

    _optimizer: Any
    _arrays: Any

    def specs(self, name_of: Callable[[Any], str | None]) -> Iterator[OptimizerSpec]:
        for one in _innermost(self._optimizer):
            if not one.built or missing_names():
                continue
            slots, hints = _slots(one), Hints.of(one, {})
            for at, weight in enumerate(one._trainable_variables):
                names = {
                    key: name_of(self._arrays.get(id(slot[at]))) for key, slot in slots.items()
                }
                yield OptimizerSpec(
                    kind=type(one).__name__,
                    weight=name_of(self._arrays.get(id(weight))),
                    state={key: name for key, name in names.items() if name},
                    counter=None,
                    active=True,
                    hints=hints,
                )


def _innermost(optimizer: Any) -> Iterator[Any]:
    """Yield the optimizers that update weights, inside any that scale the loss or split work."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from _innermost(optimizer.inner_optimizer)
    elif hasattr(optimizer, "optimizers"):
        for inner in optimizer.optimizers:
            yield from _innermost(inner)
    else:
        yield optimizer


def is_accumulating(optimizer: Any) -> bool:
    """Return whether the optimizer holds gradients that it has yet to apply."""
    return any(
        _batches(one) % one.gradient_accumulation_steps
        for one in _innermost(optimizer)
        if one.gradient_accumulation_steps
    )


@cache
def missing_names() -> list[str]:
    """Return the private names that prediction needs and Keras's optimizers lack."""
    adam, sgd = keras.optimizers.Adam(name="probe"), keras.optimizers.SGD(name="probe")
    for probe in (adam, sgd):  # Some names exist only once an optimizer is built.
        probe.build([keras.Variable(np.zeros(1, "float32"), name="probe")])
    names = "_learning_rate", "_momentums", "_trainable_variables", "_use_weight_decay"
    return missing(adam, *names, "_velocities") + missing(sgd, "momentums")


def _slots(optimizer: Any) -> dict[str, Any]:
    """Return a list of variables for each moment."""
    if isinstance(optimizer, keras.optimizers.Adam):
        return {"exp_avg": optimizer._momentums, "exp_avg_sq": optimizer._velocities}
    if isinstance(optimizer, keras.optimizers.SGD) and optimizer.momentum:
        return {"momentum_buffer": optimizer.momentums}
    return {}


def _batches(optimizer: Any) -> int:
    """Return the first variable, which counts batches, where `iterations` counts updates."""
    return int(optimizer.variables[0].numpy())
