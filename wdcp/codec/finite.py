"""Finds NaN and infinity in the values that are being saved.

An optimizer's predictor checks its values as it encodes them, with `keep_largest`, which costs
next to nothing. Other values take a pass of their own, while they are in the CPU's cache.
"""

import numpy as np

from wdcp.codec.jit import Array, Word, kernel, scalar, u32
from wdcp.format.dtypes import Words
from wdcp.format.numbers import as_numbers

# For the usual dtypes: every bit but the sign, and the bits of infinity. NaN's bits are higher.
_BITS = {
    "float32": (np.uint32(0x7FFFFFFF), 0x7F800000),
    "bfloat16": (np.uint16(0x7FFF), 0x7F80),
    "float16": (np.uint16(0x7FFF), 0x7C00),
}
_OTHER_FLOATS = ("float64", "float8", "complex", "bcomplex")


@scalar
def keep_largest(largest: Word, word: Word) -> Word:
    """Fold a float32's bits into a running maximum, which starts at 0 and ignores the sign."""
    return max(u32(largest), u32(word << 1))


@scalar
def all_finite(largest: Word) -> bool:
    """Return whether all that `keep_largest` has seen was finite."""
    return bool(largest < 0xFF000000)


def is_finite(words: Words, dtype: str) -> bool:
    if dtype in _BITS:
        magnitude, infinity = _BITS[dtype]
        return bool(_largest(words, magnitude) < infinity)
    return not dtype.startswith(_OTHER_FLOATS) or bool(np.isfinite(as_numbers(words, dtype)).all())


@kernel
def _largest(words: Array, mask: Word) -> Word:
    # The casts keep the arithmetic at the words' own width, so that it is vectorised fully.
    word = words.dtype.type
    largest = word(0)
    for i in range(words.size):
        largest = max(largest, word(words[i] & mask))
    return largest
