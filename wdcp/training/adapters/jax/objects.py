"""JAX has no objects with a `state_dict`, and no global random state."""

from typing import Any

import jax
import numpy as np

from wdcp.format.tree import Path
from wdcp.training.adapters.jax import arrays, nodes
from wdcp.training.adapters.numpy import objects as numpy_objects
from wdcp.training.restore.load_plan import LoadPlan


def state_of(value: Any, path: Path) -> None:
    return None


def loads_in_place(live: Any) -> bool:
    return nodes.is_array(live) or nodes.is_node(live)


def plan_load(live: Any, saved: Any, path: Path, plan: LoadPlan) -> bool:
    """Fill a NumPy array, which a script may start with where its steps return a JAX array."""
    if not isinstance(saved, jax.Array) or arrays.is_key(saved):
        return False
    return isinstance(live, np.ndarray) and numpy_objects.plan_load(
        live, np.asarray(saved), path, plan
    )


def random_state() -> None:
    return None


def set_random_state(state: Any) -> None:
    return None
