"""Predictors for SGD with momentum, on float32 weights `p` and momentum buffers `m`.

As with Adam, `SGD` stores the new momentum, and `SGD_SHORT` stores a short gradient instead.
"""

from typing import NamedTuple

from wdcp.codec.finite import all_finite, keep_largest
from wdcp.codec.jit import (
    Array,
    Float,
    Word,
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
from wdcp.codec.predictors.gradient import (
    gradient_from_word,
    gradient_to_word,
    moment_from_word,
    moment_to_word,
    shortened,
    with_decay,
)


class Constants(NamedTuple):
    momentum: Float
    rate: Float  # 1 - dampening
    step_size: Float  # -lr
    nesterov: Float
    l2: Float
    scale: Float
    mantissa_bits: Float


@scalar
def _named(c: Array) -> Constants:
    return Constants(c[0], c[1], c[2], c[3], c[4], c[5], c[6])


@scalar
def _ceiling(m0: Word) -> Word:
    """Bound the gradient's exponent. It is rarely more than 7 above that of the momentum."""
    return u32(u32(m0 >> 23) + 7)


@scalar
def _implied_gradient(m0: Word, m1: Word, k: Constants) -> Float:
    return f32(f32(real(m1) - f32(k.momentum * real(m0))) * f32(f32(1) / k.rate))


@scalar
def _next_m(m0: Word, g: Float, k: Constants) -> Word:
    return guess(fma(k.rate, g, f32(k.momentum * real(m0))))


@scalar
def _idle_m(p0: Word, m0: Word, k: Constants) -> Word:
    return _next_m(m0, f32(k.l2 * real(p0)), k)


@scalar
def _next_p(p0: Word, m1: Word, g: Float, k: Constants) -> Word:
    direction = fma(k.momentum, real(m1), g) if k.nesterov else real(m1)
    return guess(fma(k.step_size, direction, real(p0)))


@kernel
def _encode(p0: Array, m0: Array, p1: Array, m1: Array, c: Array, streams: Array) -> bool:
    k, out_m, out_p = _named(c), streams[0], streams[1]
    largest = u32(0)
    for i in range(p0.size):
        p, m, new_p, new_m = p0[i], m0[i], p1[i], m1[i]
        out_m[i] = moment_to_word(new_m, _idle_m(p, m, k), 4)
        out_p[i] = residual(new_p, _next_p(p, new_m, _implied_gradient(m, new_m, k), k))
        largest = keep_largest(keep_largest(largest, new_p), new_m)
    return all_finite(largest)


@kernel
def _decode(ps: Array, ms: Array, c: Array, streams: Array) -> None:
    k, in_m, in_p = _named(c), streams[0], streams[1]
    for i in range(ps.size):
        p, m = ps[i], ms[i]
        new_m = moment_from_word(in_m[i], _idle_m(p, m, k), 4)
        ps[i], ms[i] = (
            corrected(_next_p(p, new_m, _implied_gradient(m, new_m, k), k), in_p[i]),
            new_m,
        )


@kernel
def _encode_short(p0: Array, m0: Array, p1: Array, m1: Array, c: Array, streams: Array) -> bool:
    k, out_g, out_m, out_p = _named(c), streams[0], streams[1], streams[2]
    unscale = f32(1) / k.scale
    largest = u32(0)
    for i in range(p0.size):
        p, m, new_p, new_m = p0[i], m0[i], p1[i], m1[i]
        unscaled = f32(fma(-k.l2, real(p), _implied_gradient(m, new_m, k)) * unscale)
        short = u32(0) if new_m == _idle_m(p, m, k) else shortened(unscaled, k.mantissa_bits)
        word = gradient_to_word(short, _ceiling(m))
        g = with_decay(short if word else u32(0), k.scale, k.l2, p)
        out_g[i] = word
        out_m[i] = residual(new_m, _next_m(m, g, k))
        out_p[i] = residual(new_p, _next_p(p, new_m, g, k))
        largest = keep_largest(keep_largest(largest, new_p), new_m)
    return all_finite(largest)


@kernel
def _decode_short(ps: Array, ms: Array, c: Array, streams: Array) -> None:
    k, in_g, in_m, in_p = _named(c), streams[0], streams[1], streams[2]
    for i in range(ps.size):
        p, m = ps[i], ms[i]
        g = with_decay(gradient_from_word(in_g[i], _ceiling(m)), k.scale, k.l2, p)
        new_m = corrected(_next_m(m, g, k), in_m[i])
        ps[i], ms[i] = corrected(_next_p(p, new_m, g, k), in_p[i]), new_m


_FLOAT32, _CONSTANTS = ("float32",) * 2, len(Constants._fields)
SGD = Predictor("sgd", _encode, _decode, _FLOAT32, 2, _CONSTANTS)
SGD_SHORT = Predictor("sgd-short", _encode_short, _decode_short, _FLOAT32, 3, _CONSTANTS)
