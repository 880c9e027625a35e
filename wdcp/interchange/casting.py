"""Changing the width of floats without torch, and rounding as it does."""

import numpy as np

from wdcp.format.dtypes import Words, word_type
from wdcp.format.part import Piece

_FLOATS = ("float64", "float32", "float16", "bfloat16")


def is_castable(tensor: Piece) -> bool:
    """An optimizer counts its steps in a float, which a short one would round."""
    return tensor.dtype in _FLOATS and not (tensor.name.endswith(".step") and not tensor.shape)


def cast(words: Words, old: str, new: str) -> tuple[Words, bool]:
    """The nearest values, and whether any was too large and became infinite."""
    with np.errstate(all="ignore"):
        values = _values(words, old)
        single = values.astype(np.float32, copy=False)
        if new == "bfloat16":
            bits = single.view(np.uint32)
            nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
            result: Words = np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16)
        else:
            result = single.astype(new).view(word_type(new))
        return result, bool((np.isinf(_values(result, new)) & np.isfinite(values)).any())


def _values(words: Words, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (words.astype(np.uint32) << 16).view(np.float32)
    return words.view(dtype)
