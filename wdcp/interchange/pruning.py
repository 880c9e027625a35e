"""Removes from an imported state what the user skips, and what cannot be stored."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from copy import copy
from typing import Any

from wdcp.errors import UnstorableError, UsageError
from wdcp.format.limits import MAX_NESTING
from wdcp.format.patterns import matches
from wdcp.format.tree import Path, dotted
from wdcp.interchange.imported import LeftOut, RawFlattener, RawSubclass, StateDict
from wdcp.training.instances import Instance
from wdcp.training.save.flatten import is_stateful

_ATOMS = (type(None), bool, int, float, str, bytes)
_REMOVED = object()


def prune(
    state: dict[str, Any], skip: Sequence[str], *, allow_pickle: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the state that remains, and a description of each value that could not be kept.

    In a sequence, None takes the place of what is removed, so that the other items do not move.
    """
    left_out: dict[str, str] = {}
    matched: set[str] = set()

    def is_storable(value: Any) -> bool:
        try:
            RawFlattener({"value": value}, allow_pickle=allow_pickle, random={})
        except UnstorableError:
            return False
        return True

    def item(value: Any, path: Path) -> Any:
        if found := {pattern for pattern in skip if matches(dotted(path), pattern)}:
            matched.update(found)
            return _REMOVED
        return walk(value, path)

    def walk(value: Any, path: Path) -> Any:
        if is_stateful(value):  # A module or optimizer that was pickled whole.
            value = value.state_dict()
        kind = type(value)
        if kind in _ATOMS:
            return value
        if len(path) > MAX_NESTING:
            raise UsageError(f"{dotted(path[:8])}... contains itself, or is too deep. --skip it.")
        if kind in (dict, OrderedDict, Counter, defaultdict):
            items, metadata = mapping(value, path), getattr(value, "_metadata", None)
            return StateDict(items, metadata) if metadata and is_storable(metadata) else items
        if kind in (list, tuple, deque):
            children = (item(child, (*path, at)) for at, child in enumerate(value))
            kept = [None if child is _REMOVED else child for child in children]
            return deque(kept, value.maxlen) if kind is deque else kind(kept)
        if kind is Instance:
            content = walk(value.content, path)
            attributes = walk(value.attributes, path)
            return content if content is _REMOVED else Instance(value.name, content, attributes)
        if kind is not LeftOut and is_storable(value):
            return value
        left_out[dotted(path)] = _describe(value)
        return _REMOVED

    def mapping(value: Any, path: Path) -> Any:
        kept = copy(value)  # This keeps a `defaultdict`'s factory.
        kept.clear()
        for key, child in value.items():
            if type(key) not in _ATOMS and not is_storable({key: None}):
                left_out[dotted((*path, "*"))] = "the items whose keys are objects"
            elif (child := item(child, (*path, key))) is not _REMOVED:
                kept[key] = child
        return kept

    remaining = mapping(state, ())
    for pattern in skip:
        if pattern not in matched:
            raise UsageError(
                f"Nothing is left for --skip {pattern!r} to match. The source's entries are "
                f"{', '.join(map(repr, state))}."
            )
    return remaining, left_out


def _describe(value: Any) -> str:
    if isinstance(value, LeftOut):
        return value.what
    return f"a {value.name if isinstance(value, RawSubclass) else type(value).__name__}"
