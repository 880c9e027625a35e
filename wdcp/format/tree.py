"""Converts plain Python values to a tree of nodes and back, keeping their types, without pickle.

A node is None, a bool, an int, a float, a str, bytes, or a list of a tag and more nodes. Tensors
and all other values are handled by a callback.
"""

import builtins
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

from wdcp.errors import DamagedError, UnstorableError, VersionError, WdcpError
from wdcp.format.limits import MAX_NESTING, MAX_RECORD_BYTES
from wdcp.format.records import unpack_checked

Node: TypeAlias = Any
Path = tuple[object, ...]
FlattenOther = Callable[[Any, Path], Node]
BuildOther = Callable[[str, list[Any]], Any]

TENSOR, OBJECT, INSTANCE, PICKLE = "tensor", "object", "instance", "pickle"
# A dict of which each rank has some entries. Its first node is a name, which the ranks share.
SPREAD = "spread"
# Bytes that are held in tensors, and a node that is held in bytes. `large.py` writes them.
LARGE, PACKED = "large", "packed"
# The class name of an object of which only the `state_dict` is known, as after an import.
UNKNOWN_CLASS = ""
# The keys at the root of a part's tree. `LEADING` lists the buffers that DDP broadcasts.
STATE, RANDOM, LEADING, PARAMETERS = "state", "random", "leading", "parameters"
# Another such key. It holds, as text, the settings that the script built.
SETTINGS = "settings"

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {None: None} | {kind: kind.__name__ for kind in (dict, list, set, int, float, str)}
_ATOMS = frozenset((type(None), bool, float, bytes))
_DAY = ("year", "month", "day")
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
# For each of these types: its tag, and a function that returns its constructor's arguments.
_VALUE_TYPES: dict[type, tuple[str, Callable[[Any], tuple[Any, ...]]]] = {
    complex: ("complex", lambda value: (value.real, value.imag)),
    bytearray: ("bytearray", lambda value: (bytes(value),)),
    range: ("range", lambda value: (value.start, value.stop, value.step)),
    slice: ("slice", lambda value: (value.start, value.stop, value.step)),
    PosixPath: ("path", lambda value: (str(value),)),
    PurePosixPath: ("purepath", lambda value: (str(value),)),
    PureWindowsPath: ("windowspath", lambda value: (str(value),)),
    date: ("date", attrgetter(*_DAY)),
    time: ("time", attrgetter("fold", *_CLOCK)),
    datetime: ("datetime", attrgetter("fold", *_DAY, *_CLOCK)),
    timedelta: ("timedelta", attrgetter("days", "seconds", "microseconds")),
    timezone: ("timezone", lambda value: value.__getinitargs__()),
    ZoneInfo: ("zoneinfo", lambda value: (value.key,)),
    Decimal: ("decimal", lambda value: (str(value),)),
    Fraction: ("fraction", Fraction.as_integer_ratio),
    UUID: ("uuid", lambda value: (value.hex,)),
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    tag: kind for kind, (tag, _) in _VALUE_TYPES.items()
} | {
    "bytearray": lambda data: bytearray(memoryview(data)),
    "time": lambda fold, *fields: time(*fields).replace(fold=fold),
    "datetime": lambda fold, *fields: datetime(*fields).replace(fold=fold),
    "fraction": lambda numerator, denominator: Fraction(numerator, denominator),
    "int": lambda digits: int(digits, 16),
    "str": lambda data: data.decode(errors="surrogatepass"),
    "deque": lambda maxlen, *items: deque(items, maxlen),
    "defaultdict": lambda name, *items: defaultdict(_factory(name), _pairs(items)),
}
_PLAIN_TAGS = frozenset((*_SEQUENCES, *_MAPPINGS, *_BUILDERS))


def dotted(path: Path) -> str:
    """Format a path as text, such as `optimizer.state.0.exp_avg`."""
    text = ".".join(map(str, path))
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def flatten(value: Any, path: Path, other: FlattenOther) -> Node:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is str:
        if value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value):
            return value
        return ["str", value.encode(errors="surrogatepass")]
    if kind is int:
        return value if value.bit_length() < 64 else ["int", f"{value:x}"]
    if len(path) > MAX_NESTING:
        raise UnstorableError(
            f"Cannot store {dotted(path[:8])}...: it is nested over {MAX_NESTING} deep, or "
            "contains itself. Flatten it, or leave it out of the state."
        )
    if tag := _TAGS.get(kind):
        nodes = (_items if tag in _MAPPINGS else _elements)(value, path, other)
        if kind is set or kind is frozenset:
            _check_keys(nodes, path)
        return [tag, *nodes]
    if kind is deque:
        return ["deque", value.maxlen, *_elements(value, path, other)]
    if kind is defaultdict and value.default_factory in _FACTORIES:
        return ["defaultdict", _FACTORIES[value.default_factory], *_items(value, path, other)]
    if kind in _VALUE_TYPES:
        tag, arguments_of = _VALUE_TYPES[kind]
        return [tag, *_elements(arguments_of(value), path, other)]
    return other(value, path)


def _elements(values: Any, path: Path, other: FlattenOther) -> list[Node]:
    return [flatten(value, (*path, at), other) for at, value in enumerate(values)]


def _items(mapping: Any, path: Path, other: FlattenOther) -> list[Node]:
    nodes: list[Node] = []
    for key, value in mapping.items():
        inner = (*path, key)
        if type(node := flatten(key, inner, other)) is list:
            _check_keys([node], path)
        nodes += node, flatten(value, inner, other)
    return nodes


def _check_keys(nodes: list[Node], path: Path) -> None:
    """Refuse keys that are hashed by identity, since they could not be looked up after loading."""
    for node in nodes:
        if type(node) is list and node[0] != PICKLE:
            if node[0] in (TENSOR, OBJECT):
                raise UnstorableError(
                    f"Cannot store {dotted(path)}: it has a tensor or an object as a key or in a "
                    "set. Use names as keys, or a list."
                )
            _check_keys(node[1:], path)


def build(node: Node, other: BuildOther) -> Any:
    """Undo `flatten` on a checked tree. `other` gets each unknown tag and its built children."""
    if type(node) is not list:
        return node
    tag, children = node[0], [build(child, other) for child in node[1:]]
    try:
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](children)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](_pairs(children))
        if tag == LARGE:
            return _joined(*children)
        if tag == PACKED:
            return build(_unpacked(*children), other)
        return _BUILDERS[tag](*children) if tag in _BUILDERS else other(tag, children)
    except WdcpError:  # Some of our errors are also ValueErrors, but do not mean damage.
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise DamagedError(f"The checkpoint holds a malformed {tag}: {error}") from error


def is_plain(node: Node) -> bool:
    """Return whether a node holds only plain Python values, and no tensor or object."""
    return type(node) is not list or (node[0] in _PLAIN_TAGS and all(map(is_plain, node[1:])))


def unpack(packed: Node, arrays: Mapping[str, Any]) -> Node:
    """Return the node that a packed one holds, given the piece and the words of its tensors."""

    def other(tag: str, children: list[Any]) -> Any:
        return arrays[children[0]] if tag == TENSOR else _unpacked(*children)

    return build(["contents", *packed[1:]], other)


def _joined(size: int, *tensors: tuple[Any, Any]) -> bytes:
    """Return the first `size` bytes of some tensors, each of which is a piece and its words."""
    if len({piece for piece, _ in tensors}) < len(tensors):
        raise ValueError("it lists a tensor twice")
    data = b"".join(words.data for _, words in tensors)
    if not 0 <= size <= len(data):
        raise ValueError("it is longer than its tensors")
    return data[:size]


def _unpacked(data: bytes) -> Node:
    if len(data) > MAX_RECORD_BYTES:
        raise ValueError(f"it is over the limit of {MAX_RECORD_BYTES:,} bytes")
    check(node := unpack_checked(data, object))
    if not is_plain(node):
        raise ValueError("it holds more than plain values")
    return node


def unknown_tag(tag: str) -> VersionError:
    return VersionError(f"The checkpoint holds a {tag!r}, which this wdcp lacks. Upgrade wdcp.")


def _pairs(items: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _factory(name: str | None) -> Any:
    if name not in _FACTORIES.values():
        raise ValueError(f"{name!r} is not a factory")
    return name and getattr(builtins, name)


def check(node: Node, depth: int = 0) -> None:
    if type(node) is not list:
        if type(node) not in (*_ATOMS, int, str):
            raise DamagedError(f"its tree holds a {type(node).__name__}")
        return
    # One level of nesting in the state takes up to three levels of nodes.
    if not node or type(node[0]) is not str or depth > 3 * MAX_NESTING:
        raise DamagedError("its tree is malformed, or too deep")
    if node[0] == TENSOR and not (len(node) in (2, 3) and all(type(item) is str for item in node)):
        raise DamagedError("its tree holds a malformed tensor")
    for child in node[1:]:
        check(child, depth + 1)


def entries(node: Node) -> dict[str, Node]:
    """Return the children of a dict node that has string keys, without building them."""
    if type(node) is not list or node[0] != "dict" or len(node) % 2 == 0:
        raise DamagedError("The checkpoint's tree is malformed.")
    if any(type(key) is not str for key in node[1::2]):
        raise DamagedError("The checkpoint's tree has a malformed name.")
    return _pairs(node[1:])


def tensors(node: Node) -> Iterator[tuple[str, str]]:
    """Yield each tensor's name and the name that it is stored under. They differ if it is tied."""
    if type(node) is list:
        if node[0] == TENSOR:
            yield node[-1], node[1]
        for child in node[1:]:
            yield from tensors(child)


def with_spread_entries(root: Node, all_trees: Callable[[], Iterable[Node]]) -> Node:
    """Turn each spread dict into a plain one that has the entries of every rank, lowest first.

    Where several ranks have a key, the value is that in `root`, or else the lowest rank's.
    """
    if not any(_spread_dicts(root)):
        return root
    merged: dict[str, dict[str, tuple[Node, Node]]] = defaultdict(dict)
    for node in (node for other in all_trees() for node in _spread_dicts(other)):
        for key, pair in _keyed(node).items():
            merged[node[1]].setdefault(key, pair)

    def replaced(node: Node) -> Node:
        if type(node) is not list:
            return node
        if node[0] == SPREAD:
            found = merged[node[1]] | _keyed(node)
            return ["dict", *(item for pair in found.values() for item in pair)]
        return [*map(replaced, node)]

    return replaced(root)


def _keyed(spread: Node) -> dict[str, tuple[Node, Node]]:
    if len(spread) % 2 or type(spread[1]) is not str:
        raise DamagedError("its tree holds a malformed spread dict")
    return {repr(key): (key, value) for key, value in zip(spread[2::2], spread[3::2], strict=True)}


def _spread_dicts(node: Node) -> Iterator[Node]:
    waiting = [node]
    while waiting:
        if type(node := waiting.pop()) is list:
            if node[0] == SPREAD:
                yield node
            else:
                waiting += node
