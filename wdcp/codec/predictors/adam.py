"""Predictors for Adam and AdamW, on weights `p`, first moments `m` and second moments `v`.

The new first moment determines the gradient, which determines the new `v` and `p`. So `ADAM` stores
that moment. `ADAM_SHORT` stores the gradient instead, which is smaller when it is a low-precision
("short") float times a scale, as it is under autocast.
"""

from typing import NamedTuple

import numpy as np

from wdcp.codec.finite import all_finite, keep_largest
from wdcp.codec.jit import (
    Array,
    Float,
    Word,
    as_byte,
    corrected,
    f32,
    fma,
    guess,
    guess_bfloat16,
    kernel,
    real,
    residual,
    scalar,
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
    with_decay,
)


class Constants(NamedTuple):
    rate1: Float  # 1 - beta1
    beta2: Float
    rate2: Float  # 1 - beta2
    shrink: Float  # 1 - lr * decoupled weight decay
    step_size: Float  # -lr / (1 - beta1 ** step)
    root_bias: Float  # sqrt(1 - beta2 ** step)
    eps: Float
    headroom: Float  # By how many powers of two a gradient may exceed the root of `v`.
    l2: Float = 0.0
    scale: Float = 1.0
    mantissa_bits: Float = 23.0
    fused: Float = 0.0


@scalar
def _named(c: Array) -> Constants:
    return Constants(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10], c[11])


@scalar
def _ceiling(v: Word, headroom: Word) -> Word:
    return u32(u32(v >> 24) + u32(headroom + 64))


@scalar
def _implied_gradient(m0: Float, m1: Float, k: Constants) -> Float:
    return fma(f32(m1 - m0), f32(f32(1) / k.rate1), m0)


@scalar
def _next_m(m0: Float, g: Float, k: Constants) -> Float:
    return fma(k.rate1, f32(g - m0), m0)


@scalar
def _idle_m(p0: Float, m0: Float, k: Constants) -> Float:
    return _next_m(m0, f32(k.l2 * p0), k)


@scalar
def _next_v(v0: Word, g: Float, k: Constants) -> Word:
    return guess(fma(f32(k.rate2 * g), g, f32(real(v0) * k.beta2)))


@scalar
def _next_p(p0: Word, m1: Word, v1: Word, k: Constants) -> Word:
    denominator = f32(f32(np.sqrt(real(v1)) / k.root_bias) + k.eps)
    return guess(f32(f32(real(p0) * k.shrink) + f32(f32(k.step_size * real(m1)) / denominator)))


# LLVM vectorises a loop only if it writes whole words to a few arrays.
@kernel
def _encode(
    p0: Array, m0: Array, v0: Array, p1: Array, m1: Array, v1: Array, c: Array, streams: Array
) -> bool:
    k, out_m, out_v, out_p = _named(c), streams[0], streams[1], streams[2]
    largest = u32(0)
    for i in range(p0.size):
        p, m, v, new_p, new_m, new_v = p0[i], real(m0[i]), v0[i], p1[i], m1[i], v1[i]
        out_m[i] = moment_to_word(new_m, guess(_idle_m(real(p), m, k)), 4)
        out_v[i] = residual(new_v, _next_v(v, _implied_gradient(m, real(new_m), k), k))
        out_p[i] = residual(new_p, _next_p(p, new_m, new_v, k))
        largest = keep_largest(keep_largest(keep_largest(largest, new_p), new_m), new_v)
    return all_finite(largest)


@kernel
def _decode(ps: Array, ms: Array, vs: Array, c: Array, streams: Array) -> None:
    k, in_m, in_v, in_p = _named(c), streams[0], streams[1], streams[2]
    for i in range(ps.size):
        p, m = ps[i], real(ms[i])
        new_m = moment_from_word(in_m[i], guess(_idle_m(real(p), m, k)), 4)
        new_v = corrected(_next_v(vs[i], _implied_gradient(m, real(new_m), k), k), in_v[i])
        ps[i], ms[i], vs[i] = corrected(_next_p(p, new_m, new_v, k), in_p[i]), new_m, new_v


@kernel
def _encode_short(
    p0: Array, m0: Array, v0: Array, p1: Array, m1: Array, v1: Array, c: Array, streams: Array
) -> bool:
    k, out_g, out_m, out_v, out_p = _named(c), streams[0], streams[1], streams[2], streams[3]
    headroom, unscale = as_byte(k.headroom), f32(1) / k.scale
    largest = u32(0)
    for i in range(p0.size):
        p, m, v, new_p, new_m, new_v = p0[i], real(m0[i]), v0[i], p1[i], m1[i], v1[i]
        unscaled = f32(fma(-k.l2, real(p), _implied_gradient(m, real(new_m), k)) * unscale)
        idle = real(new_m) == _idle_m(real(p), m, k)
        short = u32(0) if idle else shortened(unscaled, k.mantissa_bits)
        word = gradient_to_word(short, _ceiling(v, headroom))
        g = with_decay(short if word else u32(0), k.scale, k.l2, p)
        out_g[i] = word
        out_m[i] = residual(new_m, guess(_next_m(m, g, k)))
        out_v[i] = residual(new_v, _next_v(v, g, k))
        out_p[i] = residual(new_p, _next_p(p, new_m, new_v, k))
        largest = keep_largest(keep_largest(keep_largest(largest, new_p), new_m), new_v)
    return all_finite(largest)


@kernel
def _decode_short(ps: Array, ms: Array, vs: Array, c: Array, streams: Array) -> None:
    k, in_g, in_m, in_v, in_p = _named(c), streams[0], streams[1], streams[2], streams[3]
    headroom = as_byte(k.headroom)
    for i in range(ps.size):
        p, v = ps[i], vs[i]
        g = with_decay(gradient_from_word(in_g[i], _ceiling(v, headroom)), k.scale, k.l2, p)
        new_m = corrected(guess(_next_m(real(ms[i]), g, k)), in_m[i])
        new_v = corrected(_next_v(v, g, k), in_v[i])
        ps[i], ms[i], vs[i] = corrected(_next_p(p, new_m, new_v, k), in_p[i]), new_m, new_v


@scalar
def _between_operations(value: Float, k: Constants) -> Float:
    """Round an intermediate result to bfloat16, unless the optimizer is fused and keeps float32."""
    return value if k.fused else widened(guess_bfloat16(value))


@scalar
def _next_v_bfloat16(v0: Word, m0: Float, m1: Word, k: Constants) -> Word:
    g = _implied_gradient(m0, widened(m1), k)
    decayed = _between_operations(f32(widened(v0) * k.beta2), k)
    return guess_bfloat16(fma(f32(k.rate2 * g), g, decayed))


@scalar
def _next_p_bfloat16(p0: Word, m1: Word, v1: Word, k: Constants) -> Word:
    root = _between_operations(np.sqrt(widened(v1)), k)
    denominator = _between_operations(
        f32(_between_operations(f32(root / k.root_bias), k) + k.eps), k
    )
    shrunk = _between_operations(f32(widened(p0) * k.shrink), k)
    return guess_bfloat16(f32(shrunk + f32(f32(k.step_size * widened(m1)) / denominator)))


@kernel
def _encode_bfloat16(
    p0: Array, m0: Array, v0: Array, p1: Array, m1: Array, v1: Array, c: Array, streams: Array
) -> None:
    k, out_m, out_v, out_p = _named(c), streams[0], streams[1], streams[2]
    for i in range(p0.size):
        m = widened(m0[i])
        out_m[i] = moment_to_word(u32(m1[i]), guess_bfloat16(_idle_m(widened(p0[i]), m, k)), 2)
        out_v[i] = residual(u32(v1[i]), _next_v_bfloat16(v0[i], m, m1[i], k))
    for i in range(p0.size):
        out_p[i] = residual(u32(p1[i]), _next_p_bfloat16(p0[i], m1[i], v1[i], k))


@kernel
def _decode_bfloat16(ps: Array, ms: Array, vs: Array, c: Array, streams: Array) -> None:
    k, in_m, in_v, in_p = _named(c), streams[0], streams[1], streams[2]
    for i in range(ps.size):
        m = widened(ms[i])
        new_m = moment_from_word(in_m[i], guess_bfloat16(_idle_m(widened(ps[i]), m, k)), 2)
        ms[i], vs[i] = new_m, corrected(_next_v_bfloat16(vs[i], m, new_m, k), in_v[i])
    for i in range(ps.size):
        ps[i] = corrected(_next_p_bfloat16(ps[i], ms[i], vs[i], k), in_p[i])


_FLOAT32, _CONSTANTS = ("float32",) * 3, len(Constants._fields)
ADAM = Predictor("adam", _encode, _decode, _FLOAT32, 3, _CONSTANTS)
ADAM_SHORT = Predictor("adam-short", _encode_short, _decode_short, _FLOAT32, 4, _CONSTANTS)
ADAM_BFLOAT16 = Predictor(
    "adam-bfloat16", _encode_bfloat16, _decode_bfloat16, ("bfloat16",) * 3, 3, _CONSTANTS
)
