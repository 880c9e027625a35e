"""Interprets stored words as numbers, without torch."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from wdcp.format.dtypes import ITEM_BYTES, Words

_NATIVE = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_NATIVE += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_ADDED = [name for name in ITEM_BYTES if name.startswith(("bfloat16", "float8_"))]
NUMPY_TYPES = {name: name for name in _NATIVE} | {name: getattr(ml_dtypes, name) for name in _ADDED}
# NumPy lacks these complex types, so each element is read as two floats.
_COMPLEX_HALVES = {"complex32": "float16", "bcomplex32": "bfloat16"}


def is_numeric(dtype: str) -> bool:
    """Whether each element is one number. The other dtypes hold packed values or raw bits."""
    return dtype in NUMPY_TYPES or dtype in _COMPLEX_HALVES


def as_numbers(words: Words, dtype: str) -> NDArray[Any]:
    """Convert each element to float64, or to complex128 if it is complex."""
    if dtype in _COMPLEX_HALVES:
        return as_numbers(words, _COMPLEX_HALVES[dtype]).view(np.complex128)
    with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
        return words.view(NUMPY_TYPES[dtype]).astype(complex if "complex" in dtype else float)
