"""Stored words as the numbers they stand for, without torch."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdcp.format.dtypes import Words

_NATIVE = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}
_PAIRS = {"complex32": "float16", "bcomplex32": "bfloat16"}
# Mantissa bits, the exponent's bias, and the codes that are NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
}
_BYTE_FLOATS = {*_FLOAT8, "float8_e5m2", "float8_e8m0fnu"}


def is_numeric(dtype: str) -> bool:
    """The other types are packed, or only bits."""
    return dtype in _NATIVE or dtype in _PAIRS or dtype in _BYTE_FLOATS or dtype == "bfloat16"


def as_numbers(words: Words, dtype: str) -> NDArray[Any]:
    """One float64, or one complex128, for each element."""
    if dtype in _BYTE_FLOATS:
        return _table(dtype)[words]
    if dtype in _PAIRS:
        return as_numbers(words.view(np.uint16), _PAIRS[dtype]).view(np.complex128)
    if dtype == "bfloat16":
        words, dtype = np.left_shift(words, 16, dtype=np.uint32), "float32"
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return words.view(dtype).astype(complex if dtype.startswith("complex") else float)


@cache
def _table(dtype: str) -> NDArray[Any]:
    codes = np.arange(256, dtype=np.int32)
    if dtype == "float8_e5m2":
        return as_numbers((codes << 8).astype(np.uint16), "float16")
    if dtype == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes - 127))
    bits, bias, nans = _FLOAT8[dtype]
    exponent, fraction = (codes & 0x7F) >> bits, codes % (1 << bits) / (1 << bits)
    values = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - bias)
    values[nans] = np.nan
    return np.asarray(np.where(codes & 0x80, -values, values))
