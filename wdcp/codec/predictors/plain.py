"""The two predictors that suit any tensor: `whole` predicts nothing, `difference` no change."""

from wdcp.codec.jit import (
    Array,
    Word,
    as_byte,
    corrected,
    i32,
    kernel,
    residual,
    scalar,
    u32,
    word_bytes,
)
from wdcp.codec.predictors.base import Predictor
from wdcp.format import part


@scalar
def _exponent_first(word: Word, size: int) -> Word:
    """Rotate the sign to the lowest bit, so that a float's exponent fills the top byte."""
    return u32(u32(u32(word << 1) | u32(word >> u32(8 * size - 1))) & u32((1 << 8 * size) - 1))


@scalar
def _mirrored(word: Word, ceiling: Word, size: int) -> Word:
    """Replace the top byte by its distance below `ceiling`. Doing so twice changes nothing."""
    low = u32(8 * size - 8)
    distance = u32(u32(ceiling - u32(word >> low)) & 255)
    return u32(u32(distance << low) | u32(word & u32((1 << low) - 1)))


@kernel
def ceiling(words: Array) -> int:
    """Return the constant for `whole`: the largest top byte in a sample of these words."""
    largest = u32(0)
    for i in range(0, words.size, words.size // 256 | 1):
        largest = max(largest, _exponent_first(u32(words[i]), word_bytes(words)))
    return int(largest >> 8 * word_bytes(words) - 8)


@kernel
def _encode_whole(_: Array, new: Array, constants: Array, streams: Array) -> None:
    out, top, size = streams[0], as_byte(constants[0]), word_bytes(new)
    for i in range(new.size):
        out[i] = _mirrored(_exponent_first(u32(new[i]), size), top, size)


@kernel
def _decode_whole(state: Array, constants: Array, streams: Array) -> None:
    words, top, size = streams[0], as_byte(constants[0]), word_bytes(state)
    for i in range(state.size):
        word = _mirrored(words[i], top, size)
        state[i] = u32(word >> 1) | u32(u32(word & 1) << u32(8 * size - 1))


@kernel
def _encode_difference(old: Array, new: Array, constants: Array, streams: Array) -> None:
    out, spare = streams[0], u32(32 - 8 * word_bytes(new))
    for i in range(new.size):
        out[i] = residual(u32(i32(u32(new[i] - old[i]) << spare) >> i32(spare)), u32(0))


@kernel
def _decode_difference(state: Array, constants: Array, streams: Array) -> None:
    words = streams[0]
    for i in range(state.size):
        state[i] = corrected(u32(state[i]), words[i])


WHOLE = Predictor(part.WHOLE, _encode_whole, _decode_whole, (None,), streams=1, constants=1)
DIFFERENCE = Predictor("difference", _encode_difference, _decode_difference, (None,), streams=1)
