"""Numba decorators, and the scalar operations that all predictors are built from.

Never turn on fastmath here: predictions are part of the format, and must give the same bits on
every CPU. Numba widens integers at each operation, which is why there are so many casts.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
# Inside a kernel, arrays and scalars have Numba's types, which mypy cannot follow.
Array: TypeAlias = Any
Float: TypeAlias = Any
Word: TypeAlias = Any

f32: Any = np.float32
i32: Any = np.int32
i64: Any = np.int64
u32: Any = np.uint32
u64: Any = np.uint64


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache on disk, without the setup that only compiling needs.

    Before it loads anything, Numba imports and registers all of its overloads for NumPy. That
    takes about half a second, in which no thread decodes. Compiled kernels need only its runtime.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # Another version of Numba may differ, and it knows which errors matter.
            return super().load_overload(signature, context)


def kernel(function: Function) -> Function:
    """Compile a function on first use, to run without the GIL. Cache it on disk if possible."""
    compiled = _compiled(function, nogil=True)
    with suppress(RuntimeError):  # There is no folder to write to.
        cast(Any, compiled)._cache = _KernelCache(function)
    return compiled


def subroutine(function: Function) -> Function:
    """Compile a part of a kernel. It cannot allocate, and calling it from Python would crash.

    Leaving out reference counting and the entry point for Python saves most of its compile time.
    """
    return _compiled(function, no_cpython_wrapper=True, _nrt=False)


def scalar(function: Function) -> Function:
    """Compile a `subroutine` that is always inlined, so that loops which call it are vectorised."""
    return _compiled(function, no_cpython_wrapper=True, _nrt=False, forceinline=True)


def _compiled(function: Function, **options: bool) -> Function:
    decorator = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)
    return cast(Function, decorator(function))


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
    """Return an array's item size as a compile-time constant, which `itemsize` is not."""

    def generate(context: Any, *_: Any) -> Any:
        return context.get_constant(numba.int64, array.dtype.bitwidth // 8)

    return numba.int64(array), generate


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, False))

    return numba.int64(numba.uint64), generate


@intrinsic
def shift_left(_: Any, word: Any, by: Any) -> Any:
    """Shift within 32 bits. With `<<` and a variable count, a loop may get 64-bit lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.shl(*arguments)

    return numba.uint32(numba.uint32, numba.uint32), generate


@intrinsic
def shift_right(_: Any, word: Any, by: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.lshr(*arguments)

    return numba.uint32(numba.uint32, numba.uint32), generate


@intrinsic
def nonzero_mask(_: Any, words: Any, start: Any) -> Any:
    """Return a bit for each of 64 words from `start` on, which is set if the word is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(words)(context, builder, arguments[0])
        vector = ir.VectorType(ir.IntType(32), 64)
        address = builder.bitcast(builder.gep(array.data, [arguments[1]]), vector.as_pointer())
        nonzero = builder.icmp_unsigned("!=", builder.load(address, align=4), vector(None))
        return builder.bitcast(nonzero, ir.IntType(64))

    return numba.uint64(words, numba.int64), generate


@scalar
def as_byte(constant: Float) -> Word:
    """Truncate a float to a byte. Values out of range give 0, since CPUs disagree on them."""
    return u32(i32(constant)) if 0 <= constant < 256 else u32(0)


@scalar
def guess(value: Float) -> Word:
    """Return the bits of a prediction. NaN gives 0, since its payload differs between CPUs."""
    return bits(value) if value == value else u32(0)


@scalar
def widened(half: Word) -> Float:
    """Convert the bits of a bfloat16 to a float32."""
    return real(u32(u32(half) << 16))


@scalar
def guess_bfloat16(value: Float) -> Word:
    """Return the bits of a prediction rounded to bfloat16, with ties to even."""
    word = guess(value)
    return u32(u32(word + u32(0x7FFF + u32(u32(word >> 16) & 1))) >> 16)


@scalar
def residual(actual: Word, predicted: Word) -> Word:
    """Zigzag-encode the wrapped difference, so that small errors of either sign are small."""
    error = i32(u32(actual - predicted))
    return u32(u32(error << 1) ^ u32(error >> 31))


@scalar
def corrected(predicted: Word, folded: Word) -> Word:
    return u32(predicted + u32(u32(folded >> 1) ^ u32(-(folded & 1))))
