"""What Keras's optimizers step, and how, in the terms of the codec's predictors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import keras
import numpy as np

from wdcp.codec.predictors.adam import AdamUpdate, Constants
from wdcp.codec.predictors.base import Shortness, Update
from wdcp.codec.predictors.sgd import SgdUpdate
from wdcp.training.adapters.base import OptimizerSpec


class _KerasAdamUpdate(AdamUpdate):
    def _constants(self, used: Self, short: Shortness) -> Constants:
        """Keras puts both bias corrections into the step size, and works it out in float32."""
        with np.errstate(all="ignore"):
            betas = np.array([used.beta1, used.beta2], np.float32).astype(np.float64)
            bias1, bias2 = 1 - (betas**self.step).astype(np.float32)
            step_size = -np.float32(used.lr) * np.sqrt(bias2) / bias1
        return super()._constants(used, short)._replace(step_size=step_size, root_bias=1.0)


def innermost(optimizer: Any) -> Iterator[Any]:
    """The optimizers that do the stepping, within any that scale the loss or divide the work."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from innermost(optimizer.inner_optimizer)
    elif hasattr(optimizer, "optimizers"):
        for inner in optimizer.optimizers:
            yield from innermost(inner)
    else:
        yield optimizer


def is_accumulating(optimizer: Any) -> bool:
    """Whether it holds gradients that it has yet to apply."""
    return any(
        _batches(one) % one.gradient_accumulation_steps
        for one in innermost(optimizer)
        if one.gradient_accumulation_steps
    )


def stepped(optimizer: Any, name_of: Callable[[Any], str | None]) -> Iterator[OptimizerSpec]:
    for one in innermost(optimizer):
        if not one.built:
            continue
        slots, update_of = _rule(one)
        for at, weight in enumerate(one._trainable_variables):
            names = [name_of(weight), *(name_of(slot[at]) for slot in slots)]
            yield OptimizerSpec(
                kind=type(one).__name__,
                weight=names[0],
                moments=tuple(filter(None, names[1:])),
                others=(),
                counter=None,
                active=True,
                update=partial(update_of, weight) if update_of and all(names) else None,
            )


def _rule(optimizer: Any) -> tuple[list[Any], Callable[[Any, float], Update] | None]:
    """A list of variables for each moment, and the update of a weight."""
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
    return int(optimizer._iterations.numpy())


def _last_rate(optimizer: Any, batches: int) -> float:
    rate = optimizer._learning_rate
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    rate = (
        rate(keras.ops.convert_to_tensor(max(batches - 1, 0)))
        if is_schedule
        else optimizer.learning_rate
    )
    return float(keras.ops.convert_to_numpy(rate))
