"""Numba decorators, and the scalar operations that all predictors are made of.

Never turn on fastmath here: predictions are part of the format, and must be the same bits on
every CPU. Numba widens integers at each operation, hence the many casts.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
# Inside a kernel, arrays and scalars have Numba's types, which mypy cannot follow.
Array: TypeAlias = Any
Float: TypeAlias = Any
Word: TypeAlias = Any

f32: Any = np.float32
i32: Any = np.int32
u32: Any = np.uint32
u64: Any = np.uint64


def kernel(function: Function) -> Function:
    """Compile on first use, run without the GIL, and cache on disk where a folder is writable."""
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:
        return cast(Function, numba.njit(**options)(function))


def scalar(function: Function) -> Function:
    """A helper for kernels, which LLVM folds into their loops. It counts no references."""
    return cast(Function, numba.njit(error_model="numpy", forceinline=True, _nrt=False)(function))


def _bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def bits(_: Any, value: Any) -> Any:
    return numba.uint32(numba.float32), _bitcast


@intrinsic
def real(_: Any, word: Any) -> Any:
    return numba.float32(numba.uint32), _bitcast


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return numba.float32(numba.float32, numba.float32, numba.float32), generate


@intrinsic
def word_bytes(_: Any, array: Any) -> Any:
    """An array's item size as a constant, which `itemsize` is not."""

    def generate(context: Any, *_: Any) -> Any:
        return context.get_constant(numba.int64, array.dtype.bitwidth // 8)

    return numba.int64(array), generate


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, False))

    return numba.int64(numba.uint64), generate


@scalar
def as_byte(constant: Float) -> Word:
    """CPUs disagree on how to convert a float that is out of range, so it counts as zero."""
    return u32(i32(constant)) if 0 <= constant < 256 else u32(0)


@scalar
def guess(value: Float) -> Word:
    """The bits of a prediction. CPUs disagree on the payload of a NaN, so it counts as zero."""
    return bits(value) if value == value else u32(0)


@scalar
def widened(half: Word) -> Float:
    """The float32 that a bfloat16's bits stand for."""
    return real(u32(u32(half) << 16))


@scalar
def guess_bfloat16(value: Float) -> Word:
    """The bits of a prediction rounded to bfloat16, ties to even."""
    word = guess(value)
    return u32(u32(word + u32(0x7FFF + u32(u32(word >> 16) & 1))) >> 16)


@scalar
def residual(actual: Word, predicted: Word) -> Word:
    """The wrapped difference, folded so that small errors of either sign are small numbers."""
    error = i32(u32(actual - predicted))
    return u32(u32(error << 1) ^ u32(error >> 31))


@scalar
def corrected(predicted: Word, folded: Word) -> Word:
    return u32(predicted + u32(u32(folded >> 1) ^ u32(-(folded & 1))))
