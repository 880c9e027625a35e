"""Describes Keras's optimizers to the codec's predictors, using private names of both."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Self

import keras
import numpy as np

from wdcp.codec.predictors.adam import AdamUpdate, Constants
from wdcp.codec.predictors.base import Shortness, Update
from wdcp.codec.predictors.sgd import SgdUpdate
from wdcp.integrations._patching import missing
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.adapters.numpy.updates import ArrayOptimizer


class _KerasAdamUpdate(AdamUpdate):
    def _constants(self, used: Self, short: Shortness) -> Constants:
        """Keras puts both bias corrections into the step size, and works it out in float32."""
        with np.errstate(all="ignore"):
            betas = np.array([used.beta1, used.beta2], np.float32).astype(np.float64)
            bias1, bias2 = 1 - (betas**self.step).astype(np.float32)
            step_size = -np.float32(used.lr) * np.sqrt(bias2) / bias1
        return super()._constants(used, short)._replace(step_size=step_size, root_bias=1.0)


class DescribedOptimizer(ArrayOptimizer):
    """An entry for `_optimizer`. `_arrays` maps each variable's id to its array in this save."""

    _optimizer: Any
    _arrays: Any

    def specs(self, name_of: Callable[[Any], str | None]) -> Iterator[OptimizerSpec]:
        for one in _innermost(self._optimizer):
            if not one.built or missing_names():
                continue
            slots, update_of = _rule(one)
            for at, weight in enumerate(one._trainable_variables):
                variables = [weight, *(slot[at] for slot in slots)]
                names = [name_of(self._arrays.get(id(variable))) for variable in variables]
                yield OptimizerSpec(
                    kind=type(one).__name__,
                    weight=names[0],
                    moments=tuple(filter(None, names[1:])),
                    others=(),
                    counter=None,
                    active=True,
                    update=partial(update_of, weight) if update_of and all(names) else None,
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


def _rule(optimizer: Any) -> tuple[list[Any], Callable[[Any, float], Update] | None]:
    """Return a list of variables for each moment, and a function that gives a weight's update."""
    if isinstance(optimizer, keras.optimizers.Adam):
        batches = _batches(optimizer)
        adam = partial(
            _KerasAdamUpdate,
            id(optimizer),
            step=batches // (optimizer.gradient_accumulation_steps or 1),
            lr=_last_rate(optimizer, batches),
            beta1=float(optimizer.beta_1),
            beta2=float(optimizer.beta_2),
            eps=float(optimizer.epsilon),
            decoupled=True,
            fused=False,
        )
        decay = float(optimizer.weight_decay or 0)
        return [optimizer._momentums, optimizer._velocities], lambda weight, _: adam(
            weight_decay=decay if decay and optimizer._use_weight_decay(weight) else 0.0
        )
    if isinstance(optimizer, keras.optimizers.SGD) and optimizer.momentum:
        # Keras's momentum has the learning rate and the sign in it already.
        sgd = SgdUpdate(id(optimizer), -1.0, float(optimizer.momentum), 0, 0, optimizer.nesterov)
        return [optimizer.momentums], lambda *_: sgd
    return [], None


def _batches(optimizer: Any) -> int:
    """Return the first variable, which counts batches, where `iterations` counts updates."""
    return int(optimizer.variables[0].numpy())


def _last_rate(optimizer: Any, batches: int) -> float:
    if isinstance(optimizer._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        rate = optimizer._learning_rate(keras.ops.convert_to_tensor(max(batches - 1, 0)))
    else:
        rate = optimizer.learning_rate
    return float(keras.ops.convert_to_numpy(rate))
