"""Renaming the keys of an imported `state_dict` to those that the live object uses."""

from collections.abc import Mapping
from typing import Any

from wdcp.format import tree
from wdcp.format.tree import Node, Path
from wdcp.training.adapters import active_adapters
from wdcp.training.adapters.wrappers import plain_key
from wdcp.training.distributed.declarations import bare
from wdcp.training.save.flatten import is_stateful


def items_of(node: Node) -> list[tuple[Node, Node]] | None:
    """Return the keys and values of a dict node, or None for any other node."""
    if type(node) is not list or node[0] not in ("dict", "ordered"):
        return None
    return list(zip(node[1::2], node[2::2], strict=False))


def remap_keys(node: Node, live: Any, path: Path) -> Node:
    """Return a node with its keys as `live` expects them. Nodes that wdcp saved do not change."""
    match node:
        case [tree.OBJECT, tree.UNKNOWN_CLASS, state, versions]:
            remapped = remap_keys(state, live, path)
            kept = {key for key in remapped[1::2] if type(key) is str}
            if any(
                type(key) is str and key not in kept for key in state[1::2]
            ):  # The wrappers' prefixes were dropped.
                # A wrapper and its child get the same name. The child comes later, and so wins.
                plain = {plain_key(key): child for key, child in items_of(versions) or ()}
                versions = ["dict", *(item for pair in plain.items() for item in pair)]
            return [*node[:2], remapped, versions]
    if (items := items_of(node)) is None or any(type(key) is not str for key, _ in items):
        return node
    saved, live = dict(items), bare(live)
    if type(live) is dict:
        saved = {key: remap_keys(child, live.get(key), (*path, key)) for key, child in items}
    elif is_stateful(live):
        for adapter in active_adapters().values():
            if (state := adapter.objects.state_of(live, path)) is not None:
                memory = {name: adapter.tensors.identity(value) for name, value in state.items()}
                saved = _fit_names(saved, memory, path)
    return [node[0], *(item for pair in saved.items() for item in pair)]


def _fit_names(saved: dict[str, Node], memory: Mapping[str, Any], path: Path) -> dict[str, Node]:
    """Drop wrappers' prefixes, and fill in tied names, which safetensors leaves out."""
    by_plain_name = {plain_key(name): name for name in memory}
    for key in [key for key in saved if key not in memory]:
        if (name := by_plain_name.get(plain_key(key))) and name not in saved:
            saved[name] = renamed(saved.pop(key), (*path, name))
    held = {memory[name]: node for name, node in saved.items() if memory.get(name)}
    tied = {name: held[place] for name, place in memory.items() if place in held}
    return {name: renamed(node, (*path, name)) for name, node in tied.items()} | saved


def renamed(node: Node, path: Path) -> Node:
    """Return a node for the same stored tensor, under the name that its live shard has."""
    match node:
        case [tag, [tree.TENSOR, stored, *_], *device]:
            return [tag, [tree.TENSOR, stored, tree.dotted(path)], *device]
    return node
