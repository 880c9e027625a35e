"""Moves large plain values out of a tree and into tensors, so that saves store only their changes.

The tree is stored in full at every save. A value's bytes are cut into pieces whose sizes depend
only on their position, and the last is padded. So as the value grows, no piece changes its shape.
"""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from wdcp.format import limits, tree
from wdcp.format.dtypes import Words
from wdcp.format.tree import Node, Path

# Returns the node of a tensor of bytes, given its path.
AddTensor = Callable[[Words, Path], Node]

MIN_BYTES = 4 << 10
# Only a long container is packed, so that the index has the structure of an ordinary state.
MIN_ITEMS, MIN_KEYS = 256, 1024
_SMALLEST_PIECE, _LARGEST_PIECE = 16 << 10, 1 << 20
# A piece's name is its value's, followed by this and a number.
_MARK = "#bytes"
_ROOM_FOR_MARK = 32
# For each tag, the position in the node at which its items, or its keys and values, begin.
_SEQUENCES = {"list": 1, "tuple": 1, "deque": 2}
_SETS = {"set": 1, "frozenset": 1}
_MAPPINGS = {"dict": 1, "ordered": 1, "counter": 1, "defaultdict": 2}
# The fewest nodes that a container of each kind has if it is packed.
_LONG = {tag: start + MIN_ITEMS for tag, start in (_SEQUENCES | _SETS).items()}
_LONG |= {tag: start + 2 * MIN_KEYS for tag, start in _MAPPINGS.items()}
_MAY_BE_LARGE = (list, bytes, str)


def is_piece(name: str) -> bool:
    """Return whether a tensor of this name holds part of a large value."""
    return name.rpartition(".")[2].startswith(_MARK)


def move_out(node: Node, path: Path, add: AddTensor) -> Node:
    """Return the node with its large values replaced. The lists within it are changed in place."""
    if type(node) is not list:
        if type(node) not in (bytes, str) or len(node) < MIN_BYTES or not _can_name(path):
            return node
        if type(node) is str:
            return ["str", _as_tensors(node.encode(), path, add)]
        return _as_tensors(node, path, add)
    tag = node[0]
    # The root stays a dict, since readers look up its entries.
    if tag in _LONG and len(node) >= _LONG[tag] and path and (packed := _packed(node, path)):
        return [tree.PACKED, _as_tensors(packed, path, add)]
    if tag in _MAPPINGS:
        keys = node[_MAPPINGS[tag] :: 2]
        # A resume rearranges the state of an optimizer or a scheduler before it decodes anything.
        if path and ("param_groups" in keys or "_last_lr" in keys):
            return node
        for at in range(_MAPPINGS[tag] + 1, len(node), 2):
            if type(node[at]) in _MAY_BE_LARGE:
                node[at] = move_out(node[at], (*path, node[at - 1]), add)
    elif tag in _SEQUENCES:
        for number, at in enumerate(range(_SEQUENCES[tag], len(node))):
            if type(node[at]) in _MAY_BE_LARGE:
                node[at] = move_out(node[at], (*path, number), add)
    elif tag in (tree.OBJECT, tree.INSTANCE):
        node[2] = move_out(node[2], path, add)
        if tag == tree.INSTANCE:
            node[3] = move_out(node[3], path, add)
    elif tag in ("bytearray", "str"):
        node[1] = move_out(node[1], path, add)
    return node


def _packed(container: Node, path: Path) -> bytes | None:
    """Return a container as MessagePack, or None unless it is plain and of a fitting size."""
    if not tree.is_plain(container):
        return None
    packed = msgspec.msgpack.encode(container)
    fits = MIN_BYTES <= len(packed) <= limits.MAX_RECORD_BYTES
    return packed if fits and _can_name(path) else None


def _can_name(path: Path) -> bool:
    return len(tree.dotted(path)) + _ROOM_FOR_MARK <= limits.MAX_NAME_LENGTH


def _as_tensors(data: bytes, path: Path, add: AddTensor) -> Node:
    pieces = enumerate(_pieces(data))
    return [tree.LARGE, len(data), *(add(one, (*path, f"{_MARK}{n}")) for n, one in pieces)]


def _pieces(data: bytes) -> Iterator[Words]:
    words, start = np.frombuffer(data, np.uint8), 0
    while start < words.size:
        size = min(max(start, _SMALLEST_PIECE), _LARGEST_PIECE)
        piece = words[start : start + size]
        yield piece if piece.size == size else np.pad(piece, (0, size - piece.size))
        start += size
