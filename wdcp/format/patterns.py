"""Finds and removes the parts of a tree that dotted names and glob patterns refer to."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from wdcp.format import tree
from wdcp.format.tree import Node, Path

Items = list[tuple[Any, Any]]
# Returns the keys and values directly within a value, given that value and its path.
Children = Callable[[Any, Path], Items]

# For each tag of a mapping, the position in the node at which its keys and values begin.
_MAPPINGS = {"dict": 1, "ordered": 1, "counter": 1, "defaultdict": 2}
_SEQUENCES = ("list", "tuple")
_WILDCARD = re.compile(r"[*?\[]")


def matches(name: str, pattern: str) -> bool:
    """Match a name or any prefix of it, so that `model.head` matches `model.head.weight`."""
    literal = f"{name}.".startswith(f"{pattern}.")
    return literal or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def may_match_within(name: str, pattern: str) -> bool:
    """Return False if the pattern can match neither this name nor any that extends it."""
    start, *wild = _WILDCARD.split(pattern, maxsplit=1)
    inside = pattern.startswith(f"{name}.") or (bool(wild) and f"{name}.".startswith(start))
    return inside or matches(name, pattern)


def child_path(path: Path, key: object) -> Path:
    """Extend a path. Its keys are text, so that the paths of nodes and of live values are equal."""
    return (*path, tree.dotted((key,)))


def parents(paths: Iterable[Path]) -> set[Path]:
    return {path[:length] for path in paths for length in range(len(path))}


def as_node(entries: Mapping[str, Node]) -> Node:
    return ["dict", *(item for pair in entries.items() for item in pair)]


def children(node: Node, _: Path = ()) -> Items:
    """Return the keys and nodes within a container, a data object or an object's `state_dict`."""
    if type(node) is not list:
        return []
    if at := _content_position(node):
        return children(node[at])
    if node[0] in _SEQUENCES:
        return list(enumerate(node[1:]))
    start = _MAPPINGS.get(node[0], len(node))
    return list(zip(node[start::2], node[start + 1 :: 2], strict=False))


def with_children(node: Node, items: Items) -> Node:
    """Return a copy of a container's node that holds these items in place of its own."""
    if at := _content_position(node):
        return [*node[:at], with_children(node[at], items), *node[at + 1 :]]
    if node[0] in _SEQUENCES:
        return [node[0], *(child for _, child in items)]
    return [*node[: _MAPPINGS[node[0]]], *(item for pair in items for item in pair)]


def find(
    root: Any, patterns: Collection[str], items: Children = children, path: Path = ()
) -> Iterator[Path]:
    """Yield the path of each outermost value that one of the patterns matches."""
    for key, child in items(root, path) if patterns else ():
        name = tree.dotted(inner := child_path(path, key))
        if any(matches(name, pattern) for pattern in patterns):
            yield inner
        else:
            left = [pattern for pattern in patterns if may_match_within(name, pattern)]
            yield from find(child, left, items, inner)


def find_packed(root: Node, patterns: Collection[str]) -> list[Path]:
    """Return the path of each packed container in which a pattern may match some of the items."""
    found: list[Path] = []

    def note(node: Node, path: Path) -> Node:
        found.append(path)
        return node

    _with_packed(root, patterns, note, ())
    return found


def unpacked(
    state: Mapping[str, Node], patterns: Collection[str], read: Callable[[Any], Mapping[str, Any]]
) -> dict[str, Node]:
    """Unpack those containers, so that the patterns can select within them.

    `read` is given a dict whose keys name tensors, and returns each with its piece and its words.
    """

    def unpack(node: Node, _: Path) -> Node:
        return tree.unpack(node, read(dict.fromkeys(name for _, name in tree.tensors(node))))

    return tree.entries(_with_packed(as_node(state), patterns, unpack, ()))


def _with_packed(
    node: Node, patterns: Collection[str], change: Callable[[Node, Path], Node], path: Path
) -> Node:
    if type(node) is not list or not patterns:
        return node
    if at := _content_position(node):
        return [*node[:at], _with_packed(node[at], patterns, change, path), *node[at + 1 :]]
    if node[0] == tree.PACKED:
        return change(node, path)
    items = []
    for key, child in children(node):
        name = tree.dotted(inner := child_path(path, key))
        left = [one for one in patterns if may_match_within(name, one) and not matches(name, one)]
        items.append((key, _with_packed(child, left, change, inner)))
    return with_children(node, items) if items else node


def others(root: Any, paths: Collection[Path], items: Children = children) -> set[Path]:
    """Return the paths of the outermost values that neither are at these paths nor hold them."""
    above = parents(paths)

    def walk(value: Any, path: Path) -> Iterator[Path]:
        for key, child in items(value, path):
            if (inner := child_path(path, key)) not in paths:
                yield from walk(child, inner) if inner in above else [inner]

    return set(walk(root, ()))


def without(root: Node, paths: Collection[Path]) -> Node:
    """Remove the values at these paths. In a list, None takes their place, so that none moves."""
    above = parents(paths)

    def walk(node: Node, path: Path) -> Node:
        if path not in above or not (items := children(node)):
            return node
        kept = []
        for key, child in items:
            if (inner := child_path(path, key)) not in paths:
                kept.append((key, walk(child, inner)))
            elif _is_sequence(node):
                kept.append((key, None))
        return with_children(node, kept)

    return walk(root, ())


def node_at(node: Node, path: Path) -> Node:
    """Return the node at a path, or None if there is none."""
    for name in path:
        node = next((child for key, child in children(node) if tree.dotted((key,)) == name), None)
    return node


def replaced(node: Node, path: Path, new: Node) -> Node:
    """Return a copy of a tree with another node at a path that it has."""
    if not path:
        return new
    items = [
        (key, replaced(child, path[1:], new) if tree.dotted((key,)) == path[0] else child)
        for key, child in children(node)
    ]
    return with_children(node, items)


def _content_position(node: Node) -> int:
    """Return where the node of an object has its contents, or 0 for any other node."""
    if len(node) != 4 or node[0] not in (tree.OBJECT, tree.INSTANCE):
        return 0
    return 3 if node[0] == tree.INSTANCE and node[2] is None else 2


def _is_sequence(node: Node) -> bool:
    return _is_sequence(node[at]) if (at := _content_position(node)) else node[0] in _SEQUENCES
