"""Loading pytrees. Arrays cannot be changed, so a resume builds new ones and new nodes for them.

A dict or a list that holds arrays is replaced too, and not refilled: JAX programs share such
containers freely, as in `average = params`. Only NNX's objects are loaded in place.
"""

import sys
from functools import partial
from typing import Any

import jax
import numpy as np

from wdcp.format.tree import Path
from wdcp.training.adapters.base import SavedObject
from wdcp.training.adapters.jax import arrays, nodes
from wdcp.training.restore.load_plan import NOT_SAVED, LoadPlan

is_array, arrays_in = nodes.is_array, nodes.arrays_in


def contents(value: Any) -> Any:
    while nodes.is_variable(value):
        value = value.get_raw_value()
    return nodes.children(value) if nodes.is_node(value) else value


def replaces(live: Any, saved: Any) -> bool:
    if nodes.is_named_tuple(live) and isinstance(saved, SavedObject):
        return True  # It may hold only Python's numbers until the first step.
    if nodes.is_container(live):
        return nodes.holds_arrays(live)
    return is_array(live) or nodes.is_node(live)


def plan_replacement(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    if is_array(live):
        return _plan_array(live, contents(saved), path, plan)
    if nodes.is_variable(live):
        saved = saved.get_raw_value() if nodes.is_variable(saved) else saved
        value = plan.value(live.get_raw_value(), saved, path)
        plan.actions.append(partial(live.set_raw_value, value))
        return live
    if nodes.is_nnx_object(live):
        nnx = sys.modules["flax.nnx"]
        plan.actions.append(
            partial(nnx.update, live, _plan_node(nnx.state(live), saved, path, plan))
        )
        return live
    return _plan_node(live, saved, path, plan)


def _plan_array(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    """Check a saved array, which its region has usually put on the live one's devices."""
    # Like a Python number, a weakly typed array takes its dtype from what it is combined with.
    is_weak = getattr(live, "weak_type", False) and isinstance(saved, jax.Array)
    if not (is_weak and saved.shape == live.shape):
        plan.compare(path, _describe(saved), _describe(live))
    fits = isinstance(saved, jax.Array) and saved.shape == live.shape
    sharding = arrays.sharding_of(live)
    if fits and sharding and not saved.sharding.is_equivalent_to(sharding, live.ndim):
        return jax.device_put(saved, sharding)  # It was saved as one with an array that differs.
    return saved


def _plan_node(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    items, held = nodes.children(live), saved.state if isinstance(saved, SavedObject) else saved
    if not (nodes.is_container(held) or nodes.is_named_tuple(held) or nodes.is_node(held)):
        plan.reject(path, f"saved as {_describe(saved)}, but is now {_describe(live)}")
        return live
    saved_items = nodes.children(held)
    for key in [key for key in saved_items if key not in items]:
        plan.reject((*path, key), "saved, but is not in the state")
    for key in [key for key in items if key not in saved_items]:
        plan.reject((*path, key), NOT_SAVED)
    new = {
        key: plan.value(item, saved_items.get(key, item), (*path, key))
        for key, item in items.items()
    }
    return live if all(new[key] is items[key] for key in items) else nodes.with_children(live, new)


def _describe(value: Any) -> str:
    if is_array(value) or isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {list(value.shape)}"
    return f"a {value.kind if isinstance(value, SavedObject) else type(value).__name__}"
