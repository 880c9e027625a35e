"""A predictor whose arithmetic is stored in the term, as a short list of instructions.

Optimizers differ in the order of their operations, and so in how they round. A formula can follow
any such order, so a new optimizer needs no new predictor. Instruction `n` fills register `n`, for
one block of elements at a time, which keeps the registers in the CPU's cache.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from wdcp.codec.jit import (
    Array,
    Float,
    bits,
    corrected,
    f32,
    fma,
    guess,
    guess_bfloat16,
    kernel,
    real,
    residual,
    subroutine,
    u32,
    widened,
)
from wdcp.codec.predictors.base import Predictor
from wdcp.codec.predictors.gradient import (
    gradient_from_word,
    gradient_to_word,
    moment_from_word,
    moment_to_word,
    shortened,
)
from wdcp.errors import DamagedError
from wdcp.format.part import Term

NAME = "formula"
SIZES = {"float32": 4, "bfloat16": 2}
MAX_MEMBERS = 4
# Added to the operation of an instruction that only the encoder runs.
ENCODER_ONLY = 128

_DTYPES = {size: dtype for dtype, size in SIZES.items()}
_MAX_INSTRUCTIONS = 128
_MAX_STREAMS = 6
_HEADER = struct.Struct(f"<{MAX_MEMBERS}BI")
_BLOCK = 2048
# The floats in a cache line.
_LINE = 16


class Op(IntEnum):
    """The operations, which docs/format.md defines. The last three each use the next stream."""

    CONSTANT = 0
    OLD = 1
    NEW = 2
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    DIVIDE = 6
    FMA = 7
    ROOT = 8
    MAX = 9
    SIGN = 10
    BFLOAT16 = 11
    WIDE = 12
    SHORT = 13
    MOMENT = 14
    FIX = 15


# An operation, two or three registers, and then the member or the number of mantissa bits.
Instruction = tuple[int, int, int, int]

_CONSTANTS_USED: dict[int, int] = {Op.CONSTANT: 1, Op.WIDE: 2}
_WITH_MEMBER = (Op.OLD, Op.NEW, Op.MOMENT, Op.FIX)


def term(
    members: Sequence[int], sizes: Sequence[int], code: Sequence[Instruction], numbers: list[float]
) -> Term:
    """Pack a formula. `sizes` are the bytes in an element of each member."""
    header = _HEADER.pack(*sizes, *[0] * (MAX_MEMBERS - len(sizes)), len(code))
    instructions = bytes([byte for instruction in code for byte in instruction])
    constants = struct.pack(f"<{len(numbers)}d", *numbers)
    return Term(NAME, tuple(members), header + instructions + constants)


@lru_cache(maxsize=256)
def predictor(packed: bytes) -> Predictor:
    """Unpack a formula, and check that it cannot reach outside its registers or members."""
    try:
        *sizes, count = _HEADER.unpack_from(packed)
        dtypes = tuple(_DTYPES[size] for size in bytes(sizes).rstrip(b"\0"))
        code = np.frombuffer(packed, np.uint8, 4 * count, _HEADER.size).reshape(-1, 4)
        numbers = np.frombuffer(packed, "<f8", offset=_HEADER.size + code.size).tolist()
    except (struct.error, KeyError, ValueError) as error:
        raise DamagedError("a formula is malformed") from error
    if not 0 < count <= _MAX_INSTRUCTIONS:
        raise DamagedError("a formula has an impossible length")
    constants, used, streams = np.zeros((count, 2)), 0, 0
    for at, (op, a, b, c) in enumerate(code.tolist()):
        op %= ENCODER_ONLY
        limit = len(dtypes) if op in _WITH_MEMBER else 24 if op == Op.SHORT else max(at, 1)
        needed = _CONSTANTS_USED.get(op, 0)
        if op > Op.FIX or max(a, b) >= max(at, 1) or c >= limit or used + needed > len(numbers):
            raise DamagedError("a formula has an impossible instruction")
        if needed:
            constants[at, :needed], used = numbers[used : used + needed], used + needed
        streams += op >= Op.SHORT
    if not dtypes or not 0 < streams <= _MAX_STREAMS:
        raise DamagedError("a formula has an impossible number of members or streams")

    def run(old: Sequence[Array], new: Sequence[Array], out: Array, encoding: bool) -> None:
        sides, total = (_as_halves(old), _as_halves(new)), old[0].size
        _run(code, constants, tuple(sizes), *sides, total, _registers(count, total), out, encoding)

    def encode(*arguments: Any) -> None:
        run(arguments[: len(dtypes)], arguments[len(dtypes) : -2], arguments[-1], True)

    def decode(*arguments: Any) -> None:
        run(arguments[:-2], arguments[:-2], arguments[-1], False)

    return Predictor(NAME, encode, decode, dtypes, streams, len(packed) // 4)


def _registers(count: int, total: int) -> Array:
    """Return rows that start on cache lines, and do not all compete for the same cache sets."""
    size = count * (-(-min(total, _BLOCK) // _LINE) + 1) * _LINE
    memory = np.zeros(size + _LINE, np.float32)
    return memory[-(memory.ctypes.data // 4) % _LINE :][:size].reshape(count, -1)


def _as_halves(members: Sequence[Array]) -> tuple[Array, ...]:
    """Give any members the same Numba type, so that the kernel is compiled only once."""
    halves = [words.view(np.uint16) for words in members]
    return (*halves, *halves[:1] * (MAX_MEMBERS - len(halves)))


@subroutine
def _load(halves: Array, size: int, start: int, count: int, out: Array) -> None:
    if size == 4:
        words = halves[2 * start : 2 * (start + count)].view(np.uint32)
        for i in range(count):
            out[i] = real(words[i])
    else:
        halves = halves[start:]
        for i in range(count):
            out[i] = widened(halves[i])


@subroutine
def _store(values: Array, size: int, start: int, count: int, halves: Array) -> None:
    if size == 4:
        words = halves[2 * start : 2 * (start + count)].view(np.uint32)
        for i in range(count):
            words[i] = bits(values[i])
    else:
        halves = halves[start:]
        for i in range(count):
            halves[i] = bits(values[i]) >> 16


@subroutine
def _compute(op: int, a: Array, b: Array, c: Array, k: Array, out: Array) -> None:
    if op == Op.ADD:
        for i in range(out.size):
            out[i] = a[i] + b[i]
    elif op == Op.SUBTRACT:
        for i in range(out.size):
            out[i] = a[i] - b[i]
    elif op == Op.MULTIPLY:
        for i in range(out.size):
            out[i] = a[i] * b[i]
    elif op == Op.DIVIDE:
        for i in range(out.size):
            out[i] = a[i] / b[i]
    elif op == Op.FMA:
        for i in range(out.size):
            out[i] = fma(a[i], b[i], c[i])
    elif op == Op.ROOT:
        for i in range(out.size):
            out[i] = np.sqrt(a[i])
    elif op == Op.MAX:
        for i in range(out.size):
            out[i] = a[i] if a[i] > b[i] else b[i]
    elif op == Op.SIGN:
        for i in range(out.size):
            out[i] = f32(a[i] > 0) - f32(a[i] < 0)
    elif op == Op.BFLOAT16:
        for i in range(out.size):
            out[i] = widened(guess_bfloat16(a[i]))
    else:
        first, second = k[0], k[1]
        for i in range(out.size):
            out[i] = first * np.float64(a[i]) + second * np.float64(b[i]) * np.float64(c[i])


# The next two have a loop for each case, because one that tests the size is several times slower.
@subroutine
def _encode_member(op: int, size: int, predicted: Array, new: Array, words: Array) -> None:
    if op == Op.FIX and size == 4:
        for i in range(words.size):
            words[i] = residual(bits(new[i]), guess(predicted[i]))
    elif op == Op.FIX:
        for i in range(words.size):
            words[i] = residual(u32(bits(new[i]) >> 16), guess_bfloat16(predicted[i]))
    elif size == 4:
        for i in range(words.size):
            words[i] = moment_to_word(bits(new[i]), guess(predicted[i]), 4)
    else:
        for i in range(words.size):
            words[i] = moment_to_word(u32(bits(new[i]) >> 16), guess_bfloat16(predicted[i]), 2)


@subroutine
def _decode_member(op: int, size: int, predicted: Array, words: Array, out: Array) -> None:
    if op == Op.FIX and size == 4:
        for i in range(words.size):
            out[i] = real(corrected(guess(predicted[i]), words[i]))
    elif op == Op.FIX:
        for i in range(words.size):
            out[i] = widened(corrected(guess_bfloat16(predicted[i]), words[i]))
    elif size == 4:
        for i in range(words.size):
            out[i] = real(moment_from_word(words[i], guess(predicted[i]), 4))
    else:
        for i in range(words.size):
            out[i] = widened(moment_from_word(words[i], guess_bfloat16(predicted[i]), 2))


@subroutine
def _code_short(
    estimate: Array, ceiling: Array, mantissa_bits: Float, words: Array, out: Array, encoding: bool
) -> None:
    for i in range(words.size if encoding else 0):
        short = shortened(real(guess(estimate[i])), mantissa_bits) if estimate[i] else u32(0)
        words[i] = gradient_to_word(short, u32(guess(ceiling[i]) >> 23))
    for i in range(words.size):
        out[i] = real(gradient_from_word(words[i], u32(guess(ceiling[i]) >> 23)))


@subroutine
def _run_blocks(
    code: Array,
    constants: Array,
    sizes: Any,
    old: Any,
    new: Any,
    total: int,
    registers: Array,
    streams: Array,
    encoding: bool,
) -> None:
    for start in range(0, total, _BLOCK):
        count, stream = min(total - start, _BLOCK), 0
        for at in range(len(code)):
            if code[at, 0] >= ENCODER_ONLY and not encoding:
                continue
            op, c = code[at, 0] % ENCODER_ONLY, code[at, 3]
            a, b, out = registers[code[at, 1]], registers[code[at, 2]], registers[at]
            if op == Op.CONSTANT:
                for i in range(0 if start else out.size):  # No other instruction overwrites it.
                    out[i] = constants[at, 0]
            elif op <= Op.NEW:
                _load((old if op == Op.OLD else new)[c], sizes[c], start, count, out)
            elif op < Op.SHORT:
                _compute(op, a, b, registers[c], constants[at], out)
            else:
                words, stream = streams[stream][start : start + count], stream + 1
                if op == Op.SHORT:
                    _code_short(a, b, f32(c), words, out, encoding)
                elif encoding:
                    _load(new[c], sizes[c], start, count, out)
                    _encode_member(op, sizes[c], a, out, words)
                else:
                    _decode_member(op, sizes[c], a, words, out)
                    _store(out, sizes[c], start, count, new[c])


@kernel
def _run(*arguments: Any) -> None:
    """Only a subroutine can slice arrays without counting references, which would be slow here."""
    _run_blocks(*arguments)
