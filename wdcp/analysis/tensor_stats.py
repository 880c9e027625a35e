"""Statistics of how a tensor changed, computed in blocks and then added up."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdcp.format.dtypes import Words, words_per_element
from wdcp.format.numbers import as_numbers, is_numeric

# An array of words, and the dtype that they hold.
TypedWords = tuple[Words, str]


@dataclass(frozen=True)
class TensorDiffStats:
    changed: int = 0
    # Counts of the later values. `newly_not_finite` ones were finite or absent at the earlier step.
    nan: int = 0
    infinite: int = 0
    newly_not_finite: int = 0
    # These cover only the elements that are finite at both steps.
    largest_change: float = 0.0
    change_norm: float = 0.0
    old_norm: float = 0.0

    def __add__(self, other: "TensorDiffStats") -> "TensorDiffStats":
        return TensorDiffStats(
            self.changed + other.changed,
            self.nan + other.nan,
            self.infinite + other.infinite,
            self.newly_not_finite + other.newly_not_finite,
            max(self.largest_change, other.largest_change),
            math.hypot(self.change_norm, other.change_norm),
            math.hypot(self.old_norm, other.old_norm),
        )


def diff_stats(old: TypedWords | None, new: TypedWords) -> TensorDiffStats:
    changed = 0
    if old and old[1] == new[1]:
        differs = (old[0] != new[0]).reshape(-1, words_per_element(new[1]))
        changed = int(np.count_nonzero(differs if differs.shape[1] == 1 else differs.any(axis=1)))
    if not is_numeric(new[1]):
        return TensorDiffStats(changed)
    after = as_numbers(*new)
    finite, nan = np.isfinite(after), np.isnan(after)
    nans, not_finite = int(np.count_nonzero(nan)), after.size - int(np.count_nonzero(finite))
    if not old:
        return TensorDiffStats(0, nans, not_finite - nans, not_finite)

    before = as_numbers(*old)
    if old[1] != new[1]:
        changed = int(np.count_nonzero((before != after) & ~(nan & np.isnan(before))))
    was_finite = np.isfinite(before)
    newly_bad = int(np.count_nonzero(was_finite & ~finite))
    if not (both := was_finite & finite).all():
        before, after = before[both], after[both]
    with np.errstate(over="ignore", invalid="ignore"):
        largest, change_norm = _peak_and_norm(after - before)
    return TensorDiffStats(
        changed, nans, not_finite - nans, newly_bad, largest, change_norm, _peak_and_norm(before)[1]
    )


def _peak_and_norm(values: NDArray[Any]) -> tuple[float, float]:
    sizes = np.abs(values)
    peak = float(sizes.max(initial=0))
    if peak in (0, math.inf):
        return peak, peak
    sizes /= peak  # Without scaling, the squares of a diverging run would overflow.
    return peak, peak * math.sqrt(np.einsum("i,i", sizes, sizes))
