"""Tells which of an optimizer's tensors are moments of the gradient, so that they may be rounded.

The saves may be many steps apart, so the step itself cannot be checked. The roles come from a
sample of the values, and from the keys where the values agree with them. In doubt, a tensor gets no
role, and so stays exact.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdcp.codec.choice import Sample
from wdcp.codec.predictors.base import Floats
from wdcp.codec.predictors.grid import MANTISSA_BITS
from wdcp.format.numbers import as_numbers

_FIRST_KEYS = {"exp_avg", "mu", "first_moment", "grad_avg", "average_gradient"}
_SECOND_KEYS = {"exp_avg_sq", "nu", "second_moment", "square_avg"}
_MOMENTUM_KEYS = {"momentum", "momentum_buffer", "trace"}
_SIGNED_KEYS = _FIRST_KEYS | _MOMENTUM_KEYS
_MAXIMUM_KEY = re.compile("max|hat")
# State under such keys is no moment, whatever its values look like.
_OTHER_KEY = re.compile(
    "step_size|prev|kahan|compensat|master|error|residual|noise|delta|accumul|_inf$|^(sum|ax|norm)$"
)


class Roles(NamedTuple):
    """Places in a bundle. The weight is at 0, so 0 means that no tensor has the role."""

    # The average of the gradient. It is given only together with `second`.
    first: int = 0
    # The average of the squared gradient, and the largest value that it has had.
    second: int = 0
    maximum: int = 0
    # A sum or average of gradients or updates that is not measured against `second`.
    momentum: int = 0


class _Member(NamedTuple):
    at: int
    key: str
    dtype: str
    old: Floats
    new: Floats


def find_roles(sample: Sample, dtypes: Sequence[str], keys: Sequence[str]) -> Roles:
    """Return the roles of a weight's optimizer state, which follows it in the sample."""
    weight, *state = (
        _Member(at, key.lower(), dtype, as_numbers(old, dtype), as_numbers(new, dtype))
        for at, (key, dtype, old, new) in enumerate(
            zip(("", *keys), dtypes, sample.old, sample.new, strict=False)
        )
        if dtype in MANTISSA_BITS
    )
    state = [one for one in state if _may_be_moment(one, weight)]
    signed = [one for one in state if _is_signed(one)]
    unsigned = [one for one in state if not (_is_signed(one) or one.key in _SIGNED_KEYS)]
    second, maximum = _second_moment(unsigned)
    first = second and _first_moment(state, second)
    momenta = [one for one in signed if one is not first and one.key in _MOMENTUM_KEYS]
    if len(state) == len(signed) == 1:
        momenta = [one for one in signed if one.key in _SIGNED_KEYS or _drives(one, weight)]
    if not first and len(signed) > len(momenta):
        second = maximum = None  # The optimizer may subtract an unknown tensor's square from it.
    momentum = _only(momenta)
    return Roles(*(one.at if one else 0 for one in (first, second, maximum, momentum)))


def _may_be_moment(one: _Member, weight: _Member) -> bool:
    """Rule out unused tensors, copies of the weight, and the rounding errors of its updates."""
    if one.key in _SIGNED_KEYS | _SECOND_KEYS:
        return True
    size, used = np.abs(weight.new), one.new != 0
    is_copy = np.mean(np.abs(one.new - weight.new) < size / 4) > 0.5
    is_small = np.abs(one.new) <= size * 2.0 ** -MANTISSA_BITS[weight.dtype]
    is_rounding_error = _is_signed(one) and np.mean(is_small[used]) > 0.99
    return bool(used.any() and not (is_copy or is_rounding_error or _OTHER_KEY.search(one.key)))


def _is_signed(one: _Member) -> bool:
    return bool(20 * np.count_nonzero(one.new < 0) > np.count_nonzero(one.new))


def _second_moment(unsigned: list[_Member]) -> tuple[_Member | None, _Member | None]:
    """Return the second moment, and its running maximum if there is one."""
    named = [one for one in unsigned if one.key in _SECOND_KEYS]
    maxima = [one for one in unsigned if any(_is_maximum(one, other) for other in unsigned)]
    rest = [one for one in unsigned if all(one is not other for other in maxima)]
    second = _only(named or [one for one in rest if not _MAXIMUM_KEY.search(one.key)])
    if not second or not (named or _varies_freely(second)):
        return None, None
    return second, _only([one for one in maxima if _is_maximum(one, second)])


def _is_maximum(one: _Member, of: _Member) -> bool:
    if one is of or one.key in _SECOND_KEYS or (one.new < of.new).any():
        return False
    return bool(_MAXIMUM_KEY.search(one.key)) or (
        not _MAXIMUM_KEY.search(of.key) and bool(((one.new == of.new) & (of.new > 0)).any())
    )


def _varies_freely(one: _Member) -> bool:
    """Return False for counts, masks and step sizes, which change in only a few ways."""
    moved = (one.new != one.old) & (one.new > 0)
    if one.dtype == "bfloat16":  # It has so few values that any tensor repeats them.
        return bool(moved.any()) and np.unique(one.new).size > 16
    return np.unique(one.new[moved]).size > max(0.9 * np.count_nonzero(moved), 8)


def _first_moment(state: list[_Member], second: _Member) -> _Member | None:
    named = _only([one for one in state if one.key in _FIRST_KEYS])
    if named and second.key in _SECOND_KEYS:
        return named
    signed = [one for one in ([named] if named else state) if _is_signed(one)]
    return _only([one for one in signed if _is_like_root(one, second)])


def _is_like_root(one: _Member, second: _Member) -> bool:
    """Return whether a tensor's size is what an average of the same gradients would have."""
    ratios = np.abs(one.new) / np.sqrt(second.new)
    ratios = ratios[np.isfinite(ratios)]
    # Rprop's last gradient is often set to zero, which does not happen to an average.
    is_reset = np.mean((one.new == 0) & (one.old != 0)) > 0.05
    return bool(np.sum(ratios > 0.05) > 0.1 * ratios.size and ratios.max() < 32 and not is_reset)


def _drives(one: _Member, weight: _Member) -> bool:
    """Return whether the weight moved along or against a tensor far more often than by chance."""
    votes = np.nan_to_num(np.sign(weight.new - weight.old) * np.sign(one.old + one.new))
    return bool(votes.sum() ** 2 > 25 * np.count_nonzero(votes))


def _only(found: list[_Member]) -> _Member | None:
    return found[0] if len(found) == 1 else None
