"""Encodes the one unpredictable value of a step, its gradient or moment, and finds its scale."""

import numpy as np

from wdcp.codec.jit import (
    Array,
    Float,
    Word,
    as_byte,
    bits,
    corrected,
    f32,
    fma,
    i32,
    kernel,
    real,
    residual,
    scalar,
    trailing_zeros,
    u32,
    u64,
)


@scalar
def moment_to_word(moment: Word, idle: Word, size: int) -> Word:
    """Code a float of `size` bytes against `idle`, the value it would have had with no gradient.

    The word is the folded difference of the magnitudes, with a change of sign put in as the lowest
    bit of the top byte. The bytes below are then noise, and the top byte is small.
    """
    spare, low = u32(33 - 8 * size), u32(8 * size - 8)
    folded = residual(u32(i32(u32(moment - idle) << spare) >> i32(spare)), u32(0))
    flipped = u32(u32(moment ^ idle) >> u32(8 * size - 1))
    top = u32(u32(u32(folded >> low) << 1) | flipped)
    return u32(u32(top << low) | u32(folded & u32((1 << low) - 1)))


@scalar
def moment_from_word(word: Word, idle: Word, size: int) -> Word:
    low, sign = u32(8 * size - 8), u32(1 << 8 * size - 1)
    folded = u32(u32(u32(word >> u32(low + 1)) << low) | u32(word & u32((1 << low) - 1)))
    magnitude = u32(corrected(idle, folded) & u32(sign - 1))
    return u32(magnitude | u32(u32(idle ^ u32(word << 7)) & sign))


@scalar
def gradient_to_word(gradient: Word, ceiling: Word) -> Word:
    """Pack a gradient as its exponent's distance below `ceiling`, its sign and its mantissa.

    Zero gives the word 0. One other value does too, and the caller must then treat it as zero.
    """
    distance = u32(ceiling - u32(gradient >> 23))
    rest = u32(u32(u32(gradient >> 8) & 0x800000) | u32(gradient & 0x7FFFFF))
    return u32(u32(distance << 24) | rest) if gradient else u32(0)


@scalar
def gradient_from_word(word: Word, ceiling: Word) -> Word:
    exponent = u32(u32(ceiling - u32(word >> 24)) & 255)
    rest = u32(u32(u32(word & 0x800000) << 8) | u32(word & 0x7FFFFF))
    return u32(u32(exponent << 23) | rest) if word else u32(0)


@scalar
def shortened(value: Float, mantissa_bits: Float) -> Word:
    """Return the bits of a float whose mantissa is rounded to `mantissa_bits`."""
    dropped = u32(1 << (23 - as_byte(mantissa_bits) & 31))
    return u32(u32(bits(value) + u32(dropped >> 1)) & u32(-dropped))


@scalar
def with_decay(short: Word, scale: Float, l2: Float, weight: Word) -> Float:
    """Return a short gradient as the optimizer sees it: clipped, and with L2 decay added."""
    return fma(l2, real(weight), f32(real(short) * scale))


@kernel
def _shortness(gradients: Array, scale: float) -> int:
    """Count the low mantissa bits that are zero, up to rounding, after dividing by `scale`."""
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
    convincing = 4 * gradients.size  # Random values average one zero bit each.
    if _shortness(gradients, 1.0) >= convincing:
        return 1.0
    best, best_scale = convincing, 0.0
    # Any one gradient may be a sum of short floats, and then suggests a wrong scale.
    for pivot in gradients[:6]:
        for odd in range(1, 2048, 2):
            scale = abs(np.float64(pivot)) / odd
            if _shortness(gradients[-8:], scale) >= 24:
                shortness = _shortness(gradients, scale)
                if shortness > best:
                    best, best_scale = shortness, scale
    return float(best_scale / 2 ** np.floor(np.log2(best_scale))) if best_scale else 0.0
