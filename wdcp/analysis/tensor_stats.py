"""Measuring how a tensor changed, a piece at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdcp.analysis.numbers import as_numbers, is_numeric
from wdcp.format.dtypes import Words, words_per_element

# Words, and their type.
Typed = tuple[Words, str]


@dataclass(frozen=True)
class TensorDiffStats:
    changed: int = 0
    # Counts of the later values. One that was finite or absent before is `broken`.
    nan: int = 0
    infinite: int = 0
    broken: int = 0
    # These cover the elements that are finite on both sides.
    largest_change: float = 0.0
    change_norm: float = 0.0
    old_norm: float = 0.0

    def __add__(self, other: "TensorDiffStats") -> "TensorDiffStats":
        return TensorDiffStats(
            self.changed + other.changed,
            self.nan + other.nan,
            self.infinite + other.infinite,
            self.broken + other.broken,
            max(self.largest_change, other.largest_change),
            math.hypot(self.change_norm, other.change_norm),
            math.hypot(self.old_norm, other.old_norm),
        )


def tally(old: Typed | None, new: Typed) -> TensorDiffStats:
    changed = 0
    if old and old[1] == new[1]:
        differs = (old[0] != new[0]).reshape(-1, words_per_element(new[1]))
        changed = int(np.count_nonzero(differs if differs.shape[1] == 1 else differs.any(axis=1)))
    if not is_numeric(new[1]):
        return TensorDiffStats(changed)
    after = as_numbers(*new)
    finite, nan = np.isfinite(after), np.isnan(after)
    nans, unsound = int(np.count_nonzero(nan)), after.size - int(np.count_nonzero(finite))
    if not old:
        return TensorDiffStats(0, nans, unsound - nans, unsound)

    before = as_numbers(*old)
    if old[1] != new[1]:
        changed = int(np.count_nonzero((before != after) & ~(nan & np.isnan(before))))
    was_finite = np.isfinite(before)
    broken = int(np.count_nonzero(was_finite & ~finite))
    if not (both := was_finite & finite).all():
        before, after = before[both], after[both]
    with np.errstate(over="ignore", invalid="ignore"):
        largest, change_norm = _peak_and_norm(after - before)
    return TensorDiffStats(
        changed, nans, unsound - nans, broken, largest, change_norm, _peak_and_norm(before)[1]
    )


def _peak_and_norm(values: NDArray[Any]) -> tuple[float, float]:
    sizes = np.abs(values)
    peak = float(sizes.max(initial=0))
    if peak in (0, math.inf):
        return peak, peak
    sizes /= peak  # Or the squares of a run that is blowing up would overflow.
    return peak, peak * math.sqrt(np.einsum("i,i", sizes, sizes))
