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
# Names and patterns cannot select items of a packed sequence, so a short one is never packed.
MIN_ITEMS = 256
_SMALLEST_PIECE, _LARGEST_PIECE = 16 << 10, 1 << 20
# A piece's name is its value's, followed by this and a number.
_MARK = "#bytes"
_ROOM_FOR_MARK = 32
# For each tag, the position in the node at which its items, or its keys and values, begin.
_SEQUENCES = {"list": 1, "tuple": 1, "deque": 2}
_MAPPINGS = {"dict": 1, "ordered": 1, "defaultdict": 2}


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
    if tag in _MAPPINGS:
        for at in range(_MAPPINGS[tag], len(node), 2):
            # A resume looks into an optimizer's groups before it decodes any tensor.
            if node[at] != "param_groups":
                node[at + 1] = move_out(node[at + 1], (*path, node[at]), add)
    elif tag in _SEQUENCES:
        if packed := _packed(node, path):
            return [tree.PACKED, _as_tensors(packed, path, add)]
        for number, at in enumerate(range(_SEQUENCES[tag], len(node))):
            node[at] = move_out(node[at], (*path, number), add)
    elif tag in (tree.OBJECT, tree.INSTANCE):
        node[2] = move_out(node[2], path, add)
        if tag == tree.INSTANCE:
            node[3] = move_out(node[3], path, add)
    elif tag in ("bytearray", "str"):
        node[1] = move_out(node[1], path, add)
    return node


def _packed(sequence: Node, path: Path) -> bytes | None:
    """Return a long sequence of plain values as MessagePack, and None for any other."""
    if len(sequence) - _SEQUENCES[sequence[0]] < MIN_ITEMS or not tree.is_plain(sequence):
        return None
    packed = msgspec.msgpack.encode(sequence)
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
