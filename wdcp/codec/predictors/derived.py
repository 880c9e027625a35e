"""Predictors for tensors derived from a float32 weight: its moving average and bfloat16 copy."""

from collections.abc import Sequence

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
    kernel,
    real,
    residual,
    scalar,
    u32,
)
from wdcp.codec.predictors.base import Predictor
from wdcp.format.dtypes import Words
from wdcp.format.part import Term

_SAMPLE = 1024


@scalar
def _next_average(average: Word, weight: Word, rate: Float, pull: Float, keep: Float) -> Word:
    """Predict a lerp if `pull` and `keep` are 1, or a multiply-add with 0 and the decay."""
    old = real(average)
    return guess(fma(rate, f32(real(weight) - f32(pull * old)), f32(keep * old)))


@kernel
def _encode_average(a0: Array, _: Array, a1: Array, p1: Array, c: Array, streams: Array) -> None:
    out, rate, pull, keep = streams[0], c[0], c[1], c[2]
    for i in range(a0.size):
        out[i] = residual(a1[i], _next_average(a0[i], p1[i], rate, pull, keep))


@kernel
def _decode_average(averages: Array, p1: Array, c: Array, streams: Array) -> None:
    words, rate, pull, keep = streams[0], c[0], c[1], c[2]
    for i in range(averages.size):
        averages[i] = corrected(_next_average(averages[i], p1[i], rate, pull, keep), words[i])


@kernel
def _encode_rounded(c0: Array, _: Array, c1: Array, p1: Array, c: Array, streams: Array) -> None:
    out = streams[0]
    for i in range(c1.size):
        out[i] = residual(u32(c1[i]), guess_bfloat16(real(p1[i])))


@kernel
def _decode_rounded(copies: Array, p1: Array, c: Array, streams: Array) -> None:
    words = streams[0]
    for i in range(copies.size):
        copies[i] = corrected(guess_bfloat16(real(p1[i])), words[i])


AVERAGE = Predictor("average", _encode_average, _decode_average, ("float32",) * 2, 1, 3, reads=1)
ROUNDED = Predictor(
    "rounded", _encode_rounded, _decode_rounded, ("bfloat16", "float32"), 1, reads=1
)


def terms(
    member: int, dtypes: Sequence[str], old: Sequence[Words], new: Sequence[Words]
) -> list[Term]:
    """List the terms that might derive this member of a bundle from the bundle's weight."""
    pair = dtypes[member], dtypes[0]
    if pair == ROUNDED.dtypes:
        return [ROUNDED.term((), (member, 0))]
    if pair != AVERAGE.dtypes:
        return []
    rate = _rate(old[member], new[member], new[0])
    return [AVERAGE.term(c, (member, 0)) for c in ((rate, 1, 1), (rate, 0, 1 - rate))]


def _rate(*words: Words) -> float:
    """Fit `1 - decay`. Small averages get more weight, since rounding disturbs them less."""
    with np.errstate(all="ignore"):
        old, new, weights = (
            side[:: side.size // _SAMPLE | 1].view(np.float32).astype(np.float64) for side in words
        )
        size = np.abs(old) + np.abs(new) + 1e-30
        gap, moved = (weights - old) / size, (new - old) / size
        rate = float(np.sum(gap * moved) / np.sum(gap * gap))
    # Most decays are round numbers, which a fit only approximates.
    rounded = float(f"{rate:.2g}")
    return rounded if abs(rounded - rate) < 1e-3 * abs(rate) else rate
