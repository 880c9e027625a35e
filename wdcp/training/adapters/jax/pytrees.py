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
    value = nodes.held_by(value)
    return nodes.children(value) if nodes.is_node(value) else value


def replaces(live: Any, saved: Any) -> bool:
    if nodes.is_named_tuple(live) and isinstance(saved, SavedObject):
        return True  # It may hold only Python's numbers until the first step.
    # One of the live class was saved as a data object, with the fields that JAX takes for static.
    if nodes.is_container(live) or type(saved) is type(live):
        return nodes.holds_arrays(live)
    return is_array(live) or nodes.is_node(live)


def plan_replacement(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    if is_array(live):
        return _plan_array(live, contents(saved), path, plan)
    if nodes.is_variable(live):
        value = plan.value(nodes.held_by(live), nodes.held_by(saved), path)
        # `nnx.state(model)` shares the model's variables, and each can take only one value.
        plan.claim(path, ("variable", id(live)), value, _are_equal)
        plan.actions.append(partial(live.set_raw_value, value))
        return live
    if nodes.is_nnx_object(live):
        nnx = sys.modules["flax.nnx"]
        state = _plan_node(nnx.state(live), saved, path, plan)
        plan.actions.append(partial(nnx.update, live, state))
        return live
    return _plan_node(live, saved, path, plan)


def _fits(live: Any, saved: Any) -> bool:
    """Return whether a saved array may replace a live one. An empty one stands in for any."""
    # Like a Python number, a weakly typed array takes its dtype from what it is combined with.
    has_dtype = live.dtype == saved.dtype or getattr(live, "weak_type", False)
    return (has_dtype and live.shape == saved.shape) or 0 in live.shape


def _plan_array(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    """Check a saved array, which its region has usually put on the live one's devices."""
    if not (isinstance(saved, jax.Array) and _fits(live, saved)):
        plan.compare(path, _describe(saved), _describe(live))
        return saved
    sharding = saved.shape == live.shape and arrays.sharding_of(live)
    if sharding and not saved.sharding.is_equivalent_to(sharding, live.ndim):
        return jax.device_put(saved, sharding)  # It was saved as one with an array that differs.
    return saved


def _plan_node(live: Any, saved: Any, path: Path, plan: LoadPlan) -> Any:
    items, held = nodes.children(live), saved.state if isinstance(saved, SavedObject) else saved
    if not nodes.has_children(held):
        plan.reject(path, f"saved as {_describe(saved)}, but is now {_describe(live)}")
        return live
    saved_items = nodes.children(held)
    if type(live) is list and type(held) is list:  # It may have grown, as a pool of opponents does.
        items = dict.fromkeys(saved_items) | items
    for key in [key for key in saved_items if key not in items]:
        plan.reject((*path, key), "saved, but is not in the state")
    for key in [key for key in items if key not in saved_items]:
        plan.reject((*path, key), NOT_SAVED)
    new = {
        key: plan.value(item, saved_items.get(key, item), (*path, key))
        for key, item in items.items()
    }
    return nodes.with_children(live, new)


def _are_equal(first: Any, second: Any) -> bool:
    return _describe(first) == _describe(second) and bool(np.all(first == second))


def _describe(value: Any) -> str:
    if is_array(value) or isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {list(value.shape)}"
    return f"a {value.kind if isinstance(value, SavedObject) else type(value).__name__}"
