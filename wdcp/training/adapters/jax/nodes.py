"""Taking apart the nodes of pytrees and Flax NNX's objects, one level at a time."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax import tree_util

from wdcp.format.tree import Path
from wdcp.training.adapters.base import is_instance
from wdcp.training.instances import CONTAINERS, descendants

_ATOMS = (int, float, str, bool, bytes, type(None))


def is_array(value: object) -> bool:
    """Return whether a value is an array, or stands for one, as `jax.eval_shape`'s results do."""
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_variable(value: object) -> bool:
    return is_instance(value, "flax.nnx", "Variable")


def is_nnx_object(value: object) -> bool:
    return is_instance(value, "flax.nnx", "Pytree")


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_node(value: object) -> bool:
    """Return whether a value is one of JAX's containers, and not one of Python's own.

    JAX takes any named tuple for a node, and a registered class whatever it holds. Here, one that
    has nothing to do with JAX is not, so importing JAX does not change how torch's are saved.
    """
    if is_named_tuple(value):
        return type(value).__module__.startswith("optax.") or holds_arrays(value)
    return _is_registered(value) and (not _holds_tensors(value) or holds_arrays(value))


def has_children(value: object) -> bool:
    return is_container(value) or is_named_tuple(value) or _is_registered(value)


def held_by(value: Any) -> Any:
    """Return what an NNX variable holds, or else the value itself."""
    return value.get_raw_value() if is_variable(value) else value


def children(node: Any) -> dict[Any, Any]:
    """Return what a node or a container holds, by name or position. Static fields are left out."""
    if is_nnx_object(node):
        node = sys.modules["flax.nnx"].state(node)
    if is_named_tuple(node):
        return dict(zip(node._fields, node, strict=True))
    if type(node) in CONTAINERS:
        return dict(node if isinstance(node, dict) else enumerate(node))
    return {_plain(key): child for (key,), child in _one_level(node)[0]}


def with_children(node: Any, items: dict[Any, Any]) -> Any:
    """Return a new node with the static fields of this one, and with other children."""
    if is_named_tuple(node):
        return tuple.__new__(type(node), items.values())
    if isinstance(node, dict) and type(node) in CONTAINERS:  # JAX would sort its keys.
        (new := node.copy()).clear()
        for key, item in items.items():
            new[key] = item
        return new
    if type(node) is list:
        return list(items.values())
    return _one_level(node)[1].unflatten(items.values())


def arrays_in(value: Any) -> Iterator[tuple[Path, Any]]:
    """Yield each array in a pytree with its path. Unlike JAX, be lazy and accept any keys."""
    seen = {}
    waiting: list[tuple[Path, Any]] = [((), value)]
    while waiting:
        path, value = waiting.pop()
        if is_array(value := held_by(value)):
            yield path, value
        elif id(value) not in seen and has_children(value):
            seen[id(value)], items = value, children(value).items()
            waiting += (((*path, key), one) for key, one in items if type(one) not in _ATOMS)


def holds_arrays(value: Any) -> bool:
    return next(arrays_in(value), None) is not None


def is_container(value: object) -> bool:
    """Return whether a value is one of Python's containers that JAX looks into."""
    return type(value) in CONTAINERS and isinstance(value, dict | list | tuple)


def _is_registered(value: object) -> bool:
    if type(value) in CONTAINERS or type(value) in _ATOMS:
        return False
    return is_nnx_object(value) or not tree_util.all_leaves([value])


def _holds_tensors(value: object) -> bool:
    within = descendants(value) if sys.modules.get("torch") else ()
    return any(
        is_instance(one, "torch", "Tensor") or is_instance(one, "torch.nn", "Module")
        for one in within
    )


def _one_level(node: Any) -> tuple[list[Any], Any]:
    items, structure = tree_util.tree_flatten_with_path(node, is_leaf=lambda one: one is not node)
    return items, structure


def _plain(key: Any) -> int | str:
    names = (getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name))
    name = next(names, key)
    return name if type(name) in (int, str) else str(name)
