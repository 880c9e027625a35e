"""The adapter for JAX, with optax and Flax. It imports neither of those, nor torch."""

from wdcp.training.adapters.base import Adapter
from wdcp.training.adapters.jax import arrays, distributed, objects, pytrees, ranks, updates

ADAPTER = Adapter(
    arrays, objects, optimizers=updates, layout=distributed, ranks=ranks, trees=pytrees
)
