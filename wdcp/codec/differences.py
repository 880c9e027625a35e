"""Encodes the change of one tensor on its own, as a server sends it to a follower.

A step moves all weights by about the same amount. That is many units for a weight near zero, and
seldom even one for a large weight. So the differences are sorted by the old value's exponent, which
both sides know, and each section of like differences is packed in the form that suits it.
"""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from wdcp.codec import chunks
from wdcp.codec.jit import Array, kernel, u32, u64
from wdcp.codec.predictors.plain import DIFFERENCE, WHOLE, ceiling
from wdcp.errors import DamagedError
from wdcp.format.dtypes import Words
from wdcp.format.records import BytesLike

# In smaller chunks, the sections' headers and Huffman tables would outweigh sparse changes.
CHUNK_ELEMENTS = 1 << 20
# For the same reason, a section takes in further exponents until it has this many changes.
_SECTION_CHANGES = 1024
# The lowest bit and the mask of the exponent. Words of any other dtype stay in their order.
_EXPONENTS = {
    "float32": (23, 255),
    "bfloat16": (7, 255),
    "float16": (10, 31),
    "float8_e5m2": (2, 31),
    "float8_e4m3fn": (3, 15),
}
# A section's number of words, and then its size in bytes.
_SECTION = struct.Struct("<II")
_RECIPE = (DIFFERENCE.term(),)


def encode(dtype: str, old: Words, new: Words) -> bytes:
    """Encode the change of a chunk, which must not be empty."""
    shift, mask = _EXPONENTS.get(dtype, (0, 0))
    ends, ordered, zeros = _starts(old, shift, mask), np.empty_like(old), np.zeros_like(old)
    _sort(old, new, shift, mask, ends, ordered)
    blocks: list[bytes] = []
    for section in _sections(ordered, ends):
        packed, _ = chunks.encode(_RECIPE, [zeros[: section.size]], [section])
        blocks += _SECTION.pack(section.size, len(packed)), packed
    return b"".join(blocks)


def decode(dtype: str, data: BytesLike, words: Words) -> None:
    """Turn a chunk's old words into the new ones, in place."""
    rest, ordered, start = memoryview(data), np.zeros_like(words), 0
    while len(rest) >= _SECTION.size:
        (count, size), rest = _SECTION.unpack_from(rest), rest[_SECTION.size :]
        if not 0 < count <= words.size - start:
            raise DamagedError("a section does not fit its chunk")
        chunks.decode(_RECIPE, rest[:size], [ordered[start : start + count]])
        rest, start = rest[size:], start + count
    if rest or start != words.size:
        raise DamagedError("a chunk is cut short")
    shift, mask = _EXPONENTS.get(dtype, (0, 0))
    _add_sorted(words, shift, mask, _starts(words, shift, mask), ordered)


def encode_whole(words: Words) -> bytes:
    """Encode a chunk for a follower that does not have its old value."""
    top = ceiling(words)
    return bytes([top]) + chunks.encode((WHOLE.term([top]),), [words], [words])[0]


def decode_whole(data: BytesLike, words: Words) -> None:
    if not data:
        raise DamagedError("a chunk is cut short")
    chunks.decode((WHOLE.term([data[0]]),), data[1:], [words])


def _sections(ordered: Words, ends: NDArray[np.uint32]) -> Iterator[Words]:
    """Cut the sorted differences into sections, each of one or more whole exponents."""
    start = counted = changes = 0
    for end in np.unique(ends).tolist():
        changes, counted = changes + int(np.count_nonzero(ordered[counted:end])), end
        if changes >= _SECTION_CHANGES or end == ordered.size:
            yield ordered[start:end]
            start, changes = end, 0


def _starts(words: Words, shift: int, mask: int) -> NDArray[np.uint32]:
    """Return where the words of each exponent begin in the sorted order."""
    counts = np.zeros(mask + 1, np.uint32)
    _count(words, shift, mask, counts)
    return np.cumsum(counts, dtype=np.uint32) - counts


@kernel
def _count(words: Array, shift: int, mask: int, counts: Array) -> None:
    for i in range(words.size):
        counts[u64((words[i] >> shift) & mask)] += u32(1)


@kernel
def _sort(old: Array, new: Array, shift: int, mask: int, places: Array, ordered: Array) -> None:
    """Write the differences in sorted order. This moves `places` from the starts to the ends."""
    for i in range(old.size):
        exponent = u64((old[i] >> shift) & mask)
        at = places[exponent]
        ordered[at], places[exponent] = new[i] - old[i], at + u32(1)


@kernel
def _add_sorted(words: Array, shift: int, mask: int, places: Array, ordered: Array) -> None:
    for i in range(words.size):
        exponent = u64((words[i] >> shift) & mask)
        at = places[exponent]
        words[i], places[exponent] = words[i] + ordered[at], at + u32(1)
