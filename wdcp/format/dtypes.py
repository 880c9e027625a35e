"""The dtypes that can be stored, by torch's names, and the unsigned words that hold them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.unsignedinteger[Any]]

_NAMES_BY_SIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2 "
    "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_BYTES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_WORD_TYPES = {name: np.dtype(f"<u{min(size, 4)}") for name, size in ITEM_BYTES.items()}


def word_type(dtype: str) -> np.dtype[Any]:
    """The unsigned type that the codec uses for a dtype. Elements over 4 bytes take several."""
    return _WORD_TYPES[dtype]


def words_per_element(dtype: str) -> int:
    return ITEM_BYTES[dtype] // 4 or 1
