"""optax's optimizers. Their states hold no settings, so the codec fits those to the values."""

from collections.abc import Callable, Iterator

from wdcp.codec.hints import Hints
from wdcp.training.adapters.base import OptimizerSpec
from wdcp.training.adapters.jax import arrays
from wdcp.training.adapters.jax.pairing import pair
from wdcp.training.save.flatten import Flattener


def specs(flat: Flattener) -> Iterator[OptimizerSpec]:
    own = ((name, one.piece.shape) for name, one in flat.sources.items() if one.adapter is arrays)
    for found in pair(tuple(own)):
        yield OptimizerSpec(
            kind=f"the optimizer at {found.holder}",
            weight=found.weight,
            state=found.moments,
            counter=found.counter,
            active=True,
            hints=Hints(hash(found.holder)),
            hooked=False,  # The next step may donate the arrays, and nothing can hold it back.
            builtin=True,
        )


def before_each_step(callback: Callable[[], None]) -> Callable[[], None]:
    return lambda: None
