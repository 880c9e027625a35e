"""Maps values to positions on a chart's axis, and chooses the axis's ticks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# Beyond this ratio of largest to smallest, a linear axis would show only the largest.
_LOG_RATIO = 100
# Bounds are clamped to these, so that the arithmetic cannot overflow or divide by a denormal.
_HUGE, _TINY = 1e300, 1e-300


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def __call__(self, value: float) -> float:
        """Return the value's position, from 100 at the bottom to 0 at the top."""
        transform: Callable[[float], float] = math.log10 if self.is_log else float
        low, high, at = map(transform, (self.low, self.high, min(max(value, self.low), self.high)))
        return round(100 * ((high - at) / (high - low)), 2)


def from_zero(most: int, label: Callable[[int], str]) -> Scale:
    step = math.ceil(_round_step(max(most, 1) / 4))
    high = max(-(-most // step), 1) * step
    return Scale(0, high, {tick: label(tick) for tick in range(0, high + 1, step)})


def fitting(values: Sequence[float]) -> Scale:
    """Choose a linear or logarithmic scale that fits these finite values."""
    if not values:
        return Scale(0, 1, {})
    low, high = (min(max(n, -_HUGE), _HUGE) for n in (min(values), max(values)))
    if low > _TINY and high > low * _LOG_RATIO:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        ticks = [10.0**power for power in range(first, last + 1, -(-(last - first) // 4))]
        return Scale(10.0**first, 10.0**last, {tick: f"{tick:g}" for tick in ticks}, is_log=True)
    if high - low <= max(abs(high) * 1e-4, _TINY):
        margin = max(abs(high), 1)
        return Scale(high - margin, high + margin, {high: f"{high:.4g}"})
    step = _round_step((high - low) / 4)
    ticks = [at * step for at in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Scale(ticks[0], ticks[-1], {tick: f"{tick:g}" for tick in ticks})


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next((n * power for n in (1, 2, 5) if n * power >= least), 10 * power)
