"""Adam and AdamW on float32 weights `p`, first moments `m` and second moments `v`.

Given the new first moment, the gradient follows, and from it the other two. `ADAM` stores that
moment. `ADAM_SHORT` stores the gradient instead, for when it is a short float times a scale.
"""

from typing import NamedTuple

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
    guess,
    kernel,
    real,
    residual,
    scalar,
    u32,
)
from wdcp.codec.predictors.base import Predictor
from wdcp.codec.predictors.gradient import from_word, shortened, to_word


class Constants(NamedTuple):
    rate1: Float  # 1 - beta1
    beta2: Float
    rate2: Float  # 1 - beta2
    shrink: Float  # 1 - lr * decoupled weight decay
    step_size: Float  # -lr / (1 - beta1 ** step)
    root_bias: Float  # sqrt(1 - beta2 ** step)
    eps: Float
    headroom: Float  # By how many binary orders a gradient may exceed the root of `v`.
    l2: Float = 0.0
    scale: Float = 1.0
    mantissa_bits: Float = 23.0


@scalar
def _named(c: Array) -> Constants:
    return Constants(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10])


@scalar
def _ceiling(v: Word, headroom: Word) -> Word:
    return u32(u32(u32(u32(v >> 23) + 127) >> 1) + headroom)


@scalar
def _implied_gradient(m0: Word, m1: Word, k: Constants) -> Float:
    return fma(f32(real(m1) - real(m0)), f32(f32(1) / k.rate1), real(m0))


@scalar
def _full_gradient(short: Word, p0: Word, k: Constants) -> Float:
    return fma(k.l2, real(p0), f32(real(short) * k.scale))


@scalar
def _next_m(m0: Word, g: Float, k: Constants) -> Word:
    return guess(fma(k.rate1, f32(g - real(m0)), real(m0)))


@scalar
def _idle_m(p0: Word, m0: Word, k: Constants) -> Word:
    return _next_m(m0, f32(k.l2 * real(p0)), k)


@scalar
def _next_v(v0: Word, g: Float, k: Constants) -> Word:
    return guess(fma(f32(k.rate2 * g), g, f32(real(v0) * k.beta2)))


@scalar
def _next_p(p0: Word, m1: Word, v1: Word, k: Constants) -> Word:
    denominator = f32(f32(np.sqrt(real(v1)) / k.root_bias) + k.eps)
    return guess(f32(f32(real(p0) * k.shrink) + f32(f32(k.step_size * real(m1)) / denominator)))


# Each loop writes whole words to a few arrays, or it would not be vectorised. The weights have a
# loop of their own because one long chain of divisions leaves the CPU idle.
@kernel
def _encode_weights(p0: Array, p1: Array, m1: Array, v1: Array, c: Array, out: Array) -> None:
    k = _named(c)
    for i in range(p0.size):
        out[i] = residual(p1[i], _next_p(p0[i], m1[i], v1[i], k))


@kernel
def _decode_weights(p: Array, m1: Array, v1: Array, c: Array, words: Array) -> None:
    k = _named(c)
    for i in range(p.size):
        p[i] = corrected(_next_p(p[i], m1[i], v1[i], k), words[i])


@kernel
def _encode(
    p0: Array, m0: Array, v0: Array, p1: Array, m1: Array, v1: Array, c: Array, streams: Array
) -> None:
    k, out_m, out_v = _named(c), streams[0], streams[1]
    headroom = as_byte(k.headroom)
    for i in range(p0.size):
        p, m, v, new_m, new_v = p0[i], m0[i], v0[i], m1[i], v1[i]
        out_m[i] = to_word(new_m, _idle_m(p, m, k), _ceiling(v, headroom))
        out_v[i] = residual(new_v, _next_v(v, _implied_gradient(m, new_m, k), k))
    _encode_weights(p0, p1, m1, v1, c, streams[2])


@kernel
def _decode(ps: Array, ms: Array, vs: Array, c: Array, streams: Array) -> None:
    k, in_m, in_v = _named(c), streams[0], streams[1]
    headroom = as_byte(k.headroom)
    for i in range(ps.size):
        m, v = ms[i], vs[i]
        new_m = from_word(in_m[i], _idle_m(ps[i], m, k), _ceiling(v, headroom))
        ms[i], vs[i] = new_m, corrected(_next_v(v, _implied_gradient(m, new_m, k), k), in_v[i])
    _decode_weights(ps, ms, vs, c, streams[2])


@kernel
def _encode_short(
    p0: Array, m0: Array, v0: Array, p1: Array, m1: Array, v1: Array, c: Array, streams: Array
) -> None:
    k, out_g, out_m, out_v = _named(c), streams[0], streams[1], streams[2]
    headroom, dropped = as_byte(k.headroom), u32(1 << (23 - int(k.mantissa_bits)))
    unscale = f32(1) / k.scale
    for i in range(p0.size):
        p, m, v, new_m, new_v = p0[i], m0[i], v0[i], m1[i], v1[i]
        unscaled = f32(fma(-k.l2, real(p), _implied_gradient(m, new_m, k)) * unscale)
        short = u32(0) if new_m == _idle_m(p, m, k) else shortened(bits(unscaled), dropped)
        g = _full_gradient(short, p, k)
        out_g[i] = to_word(short, u32(0), _ceiling(v, headroom))
        out_m[i] = residual(new_m, _next_m(m, g, k))
        out_v[i] = residual(new_v, _next_v(v, g, k))
    _encode_weights(p0, p1, m1, v1, c, streams[3])


@kernel
def _decode_short(ps: Array, ms: Array, vs: Array, c: Array, streams: Array) -> None:
    k, in_g, in_m, in_v = _named(c), streams[0], streams[1], streams[2]
    headroom = as_byte(k.headroom)
    for i in range(ps.size):
        m, v = ms[i], vs[i]
        g = _full_gradient(from_word(in_g[i], u32(0), _ceiling(v, headroom)), ps[i], k)
        ms[i], vs[i] = corrected(_next_m(m, g, k), in_m[i]), corrected(_next_v(v, g, k), in_v[i])
    _decode_weights(ps, ms, vs, c, streams[3])


_DTYPES, _CONSTANTS = ("float32",) * 3, len(Constants._fields)
ADAM = Predictor("adam", _encode, _decode, _DTYPES, 3, _CONSTANTS)
ADAM_SHORT = Predictor("adam-short", _encode_short, _decode_short, _DTYPES, 4, _CONSTANTS)
