"""Storing what is new in a step, a gradient or a moment, and finding the gradients' scale."""

import numpy as np

from wdcp.codec.jit import Array, Word, bits, f32, kernel, scalar, trailing_zeros, u32, u64


@scalar
def _rearranged(value: Word, ceiling: Word) -> Word:
    """The exponent as a distance below `ceiling`, then the sign, then the mantissa."""
    distance = u32(ceiling - u32(value >> 23))
    return u32(u32(distance << 24) | u32(u32(value >> 8) & 0x800000) | u32(value & 0x7FFFFF))


@scalar
def _swap_with_zero(word: Word, other: Word) -> Word:
    return u32(0) if word == other else (other if word == 0 else word)


@scalar
def to_word(value: Word, idle: Word, ceiling: Word) -> Word:
    """Code a float by its expected size. `idle`, its value without a gradient, becomes zero."""
    return _swap_with_zero(_rearranged(value, ceiling), _rearranged(idle, ceiling))


@scalar
def from_word(word: Word, idle: Word, ceiling: Word) -> Word:
    word = _swap_with_zero(word, _rearranged(idle, ceiling))
    exponent = u32(u32(ceiling - u32(word >> 24)) & 255)
    return u32(u32(exponent << 23) | u32(u32(word & 0x800000) << 8) | u32(word & 0x7FFFFF))


@scalar
def shortened(value: Word, dropped: Word) -> Word:
    """Round a float's bits to a multiple of `dropped`, a power of two."""
    return u32(u32(value + u32(dropped >> 1)) & u32(-dropped))


@kernel
def _shortness(gradients: Array, scale: float) -> int:
    """How many low mantissa bits are zero, give or take rounding, once `scale` is taken out."""
    inverse, total = f32(1) / f32(scale), 0
    for i in range(gradients.size):
        rounded = u32(bits(f32(gradients[i] * inverse)) + 8) >> 4
        total += trailing_zeros(u64(rounded | 1 << 12))
    return total


@kernel
def find_scale(gradients: Array) -> float:
    """Find the factor, in [1, 2), by which these gradients are short floats; 0 if there is none.

    Under autocast a gradient is a short float times the clipping factor. One with at most 11
    significant bits is an odd number below 2048 times that factor, so try each of those.
    """
    convincing = 4 * gradients.size  # Chance gives one bit each.
    if _shortness(gradients, 1.0) >= convincing:
        return 1.0
    for pivot in gradients[:6]:
        best, best_scale = convincing, 0.0
        for odd in range(1, 2048, 2):
            scale = abs(np.float64(pivot)) / odd
            if _shortness(gradients[-8:], scale) >= 24:
                shortness = _shortness(gradients, scale)
                if shortness > best:
                    best, best_scale = shortness, scale
        if best_scale:
            return float(best_scale / 2 ** np.floor(np.log2(best_scale)))
    return 0.0
