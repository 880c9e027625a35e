"""Predictors for values that `quantising` has moved onto a grid around their prediction.

These predictors are lossless too. Each value is stored as a code, which selects a grid point, and a
fix for any remaining difference. A `snap` kernel moves each value onto its point if that stays
within a bound, so that its fix is zero. All kernels take float32 or bfloat16 words.
"""

from typing import NamedTuple

import numpy as np

from wdcp.codec.jit import (
    Array,
    Float,
    Word,
    corrected,
    f32,
    fma,
    guess,
    guess_bfloat16,
    i32,
    kernel,
    real,
    residual,
    scalar,
    u32,
    word_bytes,
)
from wdcp.codec.predictors.base import Predictor

MANTISSA_BITS = {"float32": 23, "bfloat16": 7}


class Constants(NamedTuple):
    """The constants of `ADAM_GRID`, which predicts a weight from itself and its normed moments."""

    v_shift: Float
    v_unit: Float
    m_keep: Float
    m_unit: Float  # In units of the root of the new second moment.
    p_unit: Float
    eps: Float
    decay: Float = 0.0
    old_pull: Float = 0.0
    new_pull: Float = 0.0


@scalar
def _named(c: Array) -> Constants:
    return Constants(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8])


@scalar
def value(word: Word, size: int) -> Float:
    return real(u32(u32(word) << u32(32 - 8 * size)))


@scalar
def _to_int(number: Float) -> Word:
    """Round to an integer. Values out of range give 0, since CPUs convert them differently."""
    return i32(np.rint(number) if abs(number) < f32(1 << 30) else f32(0))


@scalar
def _code(new: Word, centre: Float, unit: Float, size: int) -> Word:
    return _to_int(f32(f32(value(new, size) - centre) / unit))


@scalar
def _point(code: Word, centre: Float, unit: Float, size: int) -> Word:
    exact = fma(f32(code), unit, centre)
    return guess(exact) if size == 4 else guess_bfloat16(exact)


@scalar
def _snapped(new: Word, centre: Float, unit: Float, bound: Float, size: int) -> Word:
    """Snap a value to its grid point if that is within `bound`. NaN and infinities never are."""
    point = _point(_code(new, centre, unit, size), centre, unit, size)
    return point if abs(f32(value(point, size) - value(new, size))) < bound else u32(new)


@scalar
def _coded(new: Word, centre: Float, unit: Float, size: int) -> tuple[Word, Word]:
    code = _code(new, centre, unit, size)
    return residual(u32(code), u32(0)), residual(u32(new), _point(code, centre, unit, size))


@scalar
def _decoded(code: Word, fix: Word, centre: Float, unit: Float, size: int) -> Word:
    return corrected(_point(i32(corrected(u32(0), code)), centre, unit, size), fix)


@scalar
def _unit_at(old: Word, unit: Float, size: int) -> Float:
    """Widen the grid to the spacing of floats near `old`, since a finer one would waste bits."""
    binade = real(u32(u32(u32(old) << u32(32 - 8 * size)) & 0x7F800000))
    spacing = f32(binade * f32(2.0**-23 if size == 4 else 2.0**-7))
    return unit if unit > spacing else spacing


@kernel
def snap(old: Array, new: Array, c: Array, bound: Float) -> None:
    unit, size = c[0], word_bytes(old)
    for i in range(old.size):
        new[i] = _snapped(new[i], value(old[i], size), _unit_at(old[i], unit, size), bound, size)


@kernel
def _encode(old: Array, new: Array, c: Array, streams: Array) -> None:
    unit, size, codes, fixes = c[0], word_bytes(old), streams[0], streams[1]
    for i in range(old.size):
        codes[i], fixes[i] = _coded(new[i], value(old[i], size), _unit_at(old[i], unit, size), size)


@kernel
def _decode(state: Array, c: Array, streams: Array) -> None:
    unit, size, codes, fixes = c[0], word_bytes(state), streams[0], streams[1]
    for i in range(state.size):
        old = state[i]
        state[i] = _decoded(codes[i], fixes[i], value(old, size), _unit_at(old, unit, size), size)


# The second moment's grid is evenly spaced in its bits, which approximate its logarithm.
@scalar
def _v_centre(v0: Word, shift: Float, size: int) -> Word:
    """Shift the old value, except for zeros and denormals, which rarely move."""
    return u32(u32(v0) + (u32(_to_int(shift)) if u32(v0) >> u32(8 * size - 9) else u32(0)))


@scalar
def _v_code(v1: Word, centre: Word, unit: Float) -> Word:
    return _to_int(f32(f32(i32(u32(u32(v1) - centre))) * f32(f32(1) / unit)))


@scalar
def _v_point(code: Word, centre: Word, unit: Float, size: int) -> Word:
    return u32(u32(centre + u32(u32(code) * u32(_to_int(unit)))) & u32((1 << 8 * size) - 1))


@scalar
def _v_near(point: Word, v1: Word, bound: Float, size: int) -> Word:
    """Return `point` if `v1` is positive and within a factor of `bound` of it, and else `v1`."""
    factor = f32(value(point, size) / value(v1, size))
    near = (factor < bound) & (f32(factor * bound) > 1) & (value(v1, size) > 0)
    return u32(point) if near else u32(v1)


@scalar
def _v_snapped(v0: Word, v1: Word, shift: Float, unit: Float, bound: Float, size: int) -> Word:
    centre = _v_centre(v0, shift, size)
    return _v_near(_v_point(_v_code(v1, centre, unit), centre, unit, size), v1, bound, size)


@scalar
def _v_coded(v0: Word, v1: Word, shift: Float, unit: Float, size: int) -> tuple[Word, Word]:
    centre = _v_centre(v0, shift, size)
    code = _v_code(v1, centre, unit)
    return residual(u32(code), u32(0)), residual(u32(v1), _v_point(code, centre, unit, size))


@scalar
def _v_decoded(v0: Word, code: Word, fix: Word, shift: Float, unit: Float, size: int) -> Word:
    return corrected(_v_point(corrected(u32(0), code), _v_centre(v0, shift, size), unit, size), fix)


@kernel
def snap_ratio(old: Array, new: Array, c: Array, bound: Float) -> None:
    shift, unit, size = c[0], c[1], word_bytes(old)
    for i in range(old.size):
        new[i] = _v_snapped(old[i], new[i], shift, unit, bound, size)


@kernel
def _encode_ratio(old: Array, new: Array, c: Array, streams: Array) -> None:
    shift, unit, size, codes, fixes = c[0], c[1], word_bytes(old), streams[0], streams[1]
    for i in range(old.size):
        codes[i], fixes[i] = _v_coded(old[i], new[i], shift, unit, size)


@kernel
def _decode_ratio(state: Array, c: Array, streams: Array) -> None:
    shift, unit, size, codes, fixes = c[0], c[1], word_bytes(state), streams[0], streams[1]
    for i in range(state.size):
        state[i] = _v_decoded(state[i], codes[i], fixes[i], shift, unit, size)


# AMSGrad's maximum needs no grid of its own, because it follows the second moment. Floats that are
# not negative have the same order as their bits.
@kernel
def snap_maximum(old: Array, _: Array, new: Array, v1: Array, bound: Float) -> None:
    """Snap the maximum after `v` has been snapped, so that it stays at least as large."""
    size = word_bytes(old)
    for i in range(old.size):
        snapped = _v_near(max(old[i], v1[i]), new[i], bound, size)
        new[i] = snapped if snapped >= v1[i] else _v_near(v1[i], new[i], bound, size)


@kernel
def _encode_maximum(old: Array, _: Array, new: Array, v1: Array, c: Array, streams: Array) -> None:
    fixes = streams[0]
    for i in range(old.size):
        fixes[i] = residual(u32(new[i]), u32(max(old[i], v1[i])))


@kernel
def _decode_maximum(state: Array, v1: Array, c: Array, streams: Array) -> None:
    fixes = streams[0]
    for i in range(state.size):
        state[i] = corrected(u32(max(state[i], v1[i])), fixes[i])


@scalar
def _has_variance(m: Word, v: Word, size: int) -> bool:
    return bool(f32(value(m, size) * value(m, size)) <= value(v, size))


@scalar
def _m_centre(m0: Word, k: Constants, size: int) -> Float:
    return f32(k.m_keep * value(m0, size))


@scalar
def _m_unit(v1: Word, k: Constants, size: int) -> Float:
    return f32(k.m_unit * np.sqrt(value(v1, size)))


@scalar
def _normed(m: Word, v: Word, k: Constants, size: int) -> Float:
    return f32(value(m, size) / f32(np.sqrt(value(v, size)) + k.eps))


@scalar
def _p_centre(p0: Word, old: Float, new: Float, k: Constants, size: int) -> Float:
    p = value(p0, size)
    return f32(p + fma(k.new_pull, new, fma(k.old_pull, old, f32(k.decay * p))))


@kernel
def snap_adam(
    p0: Array,
    m0: Array,
    v0: Array,
    p1: Array,
    m1: Array,
    v1: Array,
    c: Array,
    bounds: Array,
    centred: bool,
) -> None:
    """Snap Adam's state. `bounds` is a distance for `p`, roots of `v` for `m`, a `v` factor.

    Centred RMSprop has the same two moments, and takes the root of `v - m * m`. If the optimizer
    may be `centred`, a pair stays exact where snapping would make that negative.
    """
    k, size, p_bound, m_bound, v_bound = _named(c), word_bytes(p0), bounds[0], bounds[1], bounds[2]
    for i in range(p0.size):
        m, v = u32(m1[i]), u32(v1[i])
        new_v = _v_snapped(v0[i], v, k.v_shift, k.v_unit, v_bound, size)
        bound = f32(m_bound * np.sqrt(value(v, size)))
        new_m = _snapped(m, _m_centre(m0[i], k, size), _m_unit(new_v, k, size), bound, size)
        harmful = centred & (_has_variance(m, v, size) > _has_variance(new_m, new_v, size))
        m1[i], v1[i] = (m, v) if harmful else (new_m, new_v)
    for i in range(p0.size):
        old, new = _normed(m0[i], v0[i], k, size), _normed(m1[i], v1[i], k, size)
        unit = _unit_at(p0[i], k.p_unit, size)
        p1[i] = _snapped(p1[i], _p_centre(p0[i], old, new, k, size), unit, p_bound, size)


@kernel
def _encode_adam(
    p0: Array, m0: Array, v0: Array, p1: Array, m1: Array, v1: Array, c: Array, streams: Array
) -> None:
    k, size = _named(c), word_bytes(p0)
    codes, fixes = streams[0], streams[1]
    for i in range(p0.size):
        codes[i], fixes[i] = _v_coded(v0[i], v1[i], k.v_shift, k.v_unit, size)
    codes, fixes = streams[2], streams[3]
    for i in range(p0.size):
        codes[i], fixes[i] = _coded(m1[i], _m_centre(m0[i], k, size), _m_unit(v1[i], k, size), size)
    codes, fixes = streams[4], streams[5]
    for i in range(p0.size):
        old, new = _normed(m0[i], v0[i], k, size), _normed(m1[i], v1[i], k, size)
        unit = _unit_at(p0[i], k.p_unit, size)
        codes[i], fixes[i] = _coded(p1[i], _p_centre(p0[i], old, new, k, size), unit, size)


@kernel
def _decode_adam(ps: Array, ms: Array, vs: Array, c: Array, streams: Array) -> None:
    k, size = _named(c), word_bytes(ps)
    # Decoding the weight needs the old moments, so the new ones are kept in the code streams.
    new_v, fixes = streams[0], streams[1]
    for i in range(ps.size):
        new_v[i] = _v_decoded(vs[i], new_v[i], fixes[i], k.v_shift, k.v_unit, size)
    new_m, fixes = streams[2], streams[3]
    for i in range(ps.size):
        unit = _m_unit(new_v[i], k, size)
        new_m[i] = _decoded(new_m[i], fixes[i], _m_centre(ms[i], k, size), unit, size)
    codes, fixes = streams[4], streams[5]
    for i in range(ps.size):
        old, new = _normed(ms[i], vs[i], k, size), _normed(new_m[i], new_v[i], k, size)
        unit = _unit_at(ps[i], k.p_unit, size)
        ps[i] = _decoded(codes[i], fixes[i], _p_centre(ps[i], old, new, k, size), unit, size)
    for i in range(ps.size):
        ms[i], vs[i] = new_m[i], new_v[i]


_CONSTANTS = len(Constants._fields)
GRID = {
    "float32": Predictor("grid", _encode, _decode, ("float32",), 2, 1),
    "bfloat16": Predictor("grid-bfloat16", _encode, _decode, ("bfloat16",), 2, 1),
}
ADAM_GRID = {
    dtype: Predictor(f"adam-{grid.name}", _encode_adam, _decode_adam, (dtype,) * 3, 6, _CONSTANTS)
    for dtype, grid in GRID.items()
}
RATIO_GRID = {
    dtype: Predictor(f"ratio-{grid.name}", _encode_ratio, _decode_ratio, (dtype,), 2, 2)
    for dtype, grid in GRID.items()
}
MAXIMUM = {
    dtype: Predictor(name, _encode_maximum, _decode_maximum, (dtype,) * 2, 1, reads=1)
    for dtype, name in (("float32", "maximum"), ("bfloat16", "maximum-bfloat16"))
}
