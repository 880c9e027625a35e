"""Selects part of a checkpoint's tree by dotted names and glob patterns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wdcp.errors import MismatchError
from wdcp.format import patterns, tree
from wdcp.format.tree import Node
from wdcp.training.restore.remap_keys import items_of

# These objects keep their weights under `model`, beside their optimizer.
_ENGINES = ("DeepSpeedEngine",)


@dataclass(frozen=True)
class Picked:
    node: Node
    # The path of `node`, if it is not the whole state.
    root: str = ""

    def tensors(self) -> list[tuple[str, str]]:
        """List each tensor's name relative to the root, with the name that it is stored under."""
        prefix = f"{self.root}." if self.root else ""
        return [(name.removeprefix(prefix), stored) for name, stored in tree.tensors(self.node)]


def pick(state: Mapping[str, Node], only: Sequence[str]) -> Picked:
    """Select what matches. Naming a single mapping makes it the root; otherwise names stay full."""
    whole = patterns.as_node(state)
    if not only:
        return Picked(whole)
    for pattern in only:
        if not any(patterns.find(whole, [pattern])):
            raise MismatchError(
                f"Nothing in the checkpoint matches {pattern!r}. Its entries are "
                f"{', '.join(map(repr, state))}; `wdcp show` gives their tensors."
            )
    if len(set(only)) == 1 and (inner := _mapping_at(whole, (), only[0])):
        return Picked(inner, only[0])
    unwanted = patterns.others(whole, set(patterns.find(whole, only)))
    return Picked(patterns.without(whole, unwanted))


def weights_entry(state: Mapping[str, Node]) -> list[str]:
    """Return what `pick` takes to select a model's weights alone, or nothing if that is unclear."""
    engines = [name for name, node in state.items() if _is_object(node) and node[1] in _ENGINES]
    plain = [name for name in ("model", "adapter") if name in state and name not in engines]
    return [*plain, *(f"{name}.model" for name in engines)][:1]


def _items(node: Node) -> list[tuple[Node, Node]] | None:
    return items_of(node[2] if _is_object(node) else node)


def _is_object(node: Node) -> bool:
    return type(node) is list and len(node) == 4 and node[0] == tree.OBJECT


def _mapping_at(node: Node, path: tree.Path, name: str) -> Node:
    if (items := _items(node)) is None:
        return None
    if path and tree.dotted(path) == name:
        return node
    # A module's state_dict is flat, so a submodule is the set of keys with its prefix.
    prefix = name.removeprefix(f"{tree.dotted(path)}.") + "."
    if _is_object(node) and name.startswith(f"{tree.dotted(path)}."):
        inside = [(key, sub) for key, sub in items if type(key) is str and key.startswith(prefix)]
        if inside:
            return ["dict", *(x for key, sub in inside for x in (key.removeprefix(prefix), sub))]
    return next(filter(None, (_mapping_at(sub, (*path, key), name) for key, sub in items)), None)
