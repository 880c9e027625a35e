"""The moving averages of the gradient and of its square, which most families keep."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from wdcp.codec.families.draft import GRADIENT_BITS, Draft
from wdcp.codec.families.expressions import Expression, Value, fma, wide
from wdcp.codec.predictors.base import Shortness

# Tried where an optimizer does not say what its decay is, and it cannot be fitted.
USUAL_DECAYS = 0.9, 0.95, 0.99, 0.98, 0.999


class Average(NamedTuple):
    """The rule `x = keep * x + rate * y`."""

    keep: float
    rate: float

    @classmethod
    def of(cls, decay: float) -> Self:
        return cls(np.float64(decay), 1 - np.float64(decay))


def pick_decay(draft: Draft, member: int, *hints: float | None) -> float:
    """Choose the decay of a momentum, where no second moment allows it to be fitted."""

    def gives_full_gradients(decay: float) -> bool:
        added = wide(1, draft.new[member], -decay, draft.old[member])
        return not draft.scale(added, draft.size(member))

    # Any decay suits full gradients, but only the true one shows that gradients are short.
    usual = sorted(USUAL_DECAYS, key=gives_full_gradients) if not any(hints) else USUAL_DECAYS
    return draft.setting("momentum", *hints, *usual)


class _Form(NamedTuple):
    """One way to update an average, with the factors that its rounded constants amount to."""

    update: Callable[[Expression, Value], Expression]
    factors: Average


def _forms(draft: Draft, member: int, average: Average) -> list[_Form]:
    """List the ways to update an average. The first is `mul_` and then `add_` with `alpha`."""
    keep, rate = (np.float64(np.float32(factor)) for factor in average)
    both, by_rate, by_keep = Average(keep, rate), Average(1 - rate, rate), Average(keep, 1 - keep)

    def kept(x: Expression) -> Expression:
        return draft.stored(x * keep, member)

    def added(y: Value) -> Expression:
        return draft.stored(fma(rate, y, 0.0), member)

    forms = [
        _Form(lambda x, y: fma(rate, y, kept(x)), both),
        _Form(lambda x, y: kept(x) + added(y), both),
        _Form(lambda x, y: fma(keep, x, added(y)), both),
        # CUDA's fused kernels, as in torch 2.4.
        _Form(lambda x, y: wide(average.keep, x, average.rate, y), average),
    ]
    if abs(average.keep + average.rate - 1) > 1e-9:
        return forms
    return [
        *forms,
        # CUDA's fused Adam as in torch 2.13.
        _Form(lambda x, y: fma(keep, x, fma(-keep, y, y)), by_keep),
        # `lerp` by hand, as torch does it with a rate of a half or more, and with a smaller one.
        _Form(lambda x, y: x - added(x - y), by_rate),
        _Form(lambda x, y: fma(1 - rate, x - y, y), by_rate),
        _Form(lambda x, y: fma(-rate, x - y, x), by_rate),
    ]


def first_moment(
    draft: Draft,
    member: int,
    average: Average,
    *,
    l2: float = 0.0,
    ceiling: Value | None = None,
    lerp_first: bool = False,
) -> tuple[Expression, Expression]:
    """Code the average of the gradients. Return the gradient, with L2 decay, and the new average.

    This is the part of a step that cannot be predicted. If the gradient is a short float times a
    scale, as under autocast, it is stored. Otherwise the new average is, and implies the gradient.
    """
    forms = _forms(draft, member, average)
    update, (keep, rate) = draft.rounding("first moment", *(forms[::-1] if lerp_first else forms))
    weight, old, new = draft.old[0], draft.old[member], draft.new[member]
    idle = update(old, weight * l2 if l2 else 0.0)

    def implied_by(moment: Expression) -> Expression:
        return wide(1 / rate, moment, -keep / rate, old)

    is_precise = draft.dtypes[member] == "float32"
    mantissa_bits = draft.pick(GRADIENT_BITS, 23, 7, 10, 15) if is_precise else 23
    bare = implied_by(new) - weight * l2 if l2 else implied_by(new)
    if mantissa_bits == 23 or not (scale := draft.scale(bare, draft.size(member))):
        moment = draft.moment(member, idle)
        return implied_by(moment), moment
    draft.shortness = Shortness(scale, mantissa_bits)
    # This is exactly 0 for a weight that got no gradient.
    estimate = (new - idle) * (1 / (rate * scale))
    if ceiling is None:
        ceilings: tuple[Value, ...] = old * (16 / rate), draft.ceiling(estimate)
        ceiling = draft.rounding("ceiling", *ceilings)
    gradient = draft.short(estimate, ceiling, mantissa_bits) * scale
    if l2:
        gradient = with_l2(draft, gradient, l2)
    return gradient, draft.fix(member, update(old, gradient))


def with_l2(draft: Draft, gradient: Expression, l2: float) -> Expression:
    weight = draft.old[0]
    fused, apart = fma(l2, weight, gradient), weight * l2 + gradient
    return draft.rounding("l2", fused, apart, wide(1, gradient, l2, weight))


def second_moment(draft: Draft, member: int, average: Average, gradient: Expression) -> Expression:
    """Code the average of the squared gradients, and return its new value."""
    old, (keep, rate), square = draft.old[member], average, gradient * gradient
    kept = draft.stored(old * keep, member)
    predicted = draft.rounding(
        "second moment",
        fma(gradient * rate, gradient, kept),  # `addcmul_` on a CPU. On CUDA it squares first.
        kept + gradient * rate * gradient,
        fma(keep, old, gradient * rate * gradient),
        wide(keep, old, rate, gradient, gradient),
        *(form.update(old, square) for form in _forms(draft, member, average)),
    )
    return draft.fix(member, predicted)
