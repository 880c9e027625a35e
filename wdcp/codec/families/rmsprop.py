"""RMSprop and Adagrad: the gradient is divided by the root of `v`, its squares' average or sum.

RMSprop may add that quotient to a momentum, and may centre `v` on the average gradient. Without
that average, the state holds no trace of the gradient's sign, so the gradient itself is stored.
"""

from collections.abc import Callable

from wdcp.codec.families.draft import GRADIENT_BITS, Draft
from wdcp.codec.families.expressions import Expression, fma, maximum, root, sign
from wdcp.codec.families.moments import (
    USUAL_DECAYS,
    Average,
    first_moment,
    second_moment,
    with_l2,
)
from wdcp.codec.families.weights import Pull, add, decay_hints, fitted, step_weight
from wdcp.codec.predictors.base import Shortness
from wdcp.format.part import Term

_V = 1


def with_momentum(draft: Draft) -> Term:
    return rmsprop(draft, momentum=2)


def centered(draft: Draft) -> Term:
    return rmsprop(draft, mean=2)


def centered_with_momentum(draft: Draft) -> Term:
    return rmsprop(draft, momentum=2, mean=3)


def rmsprop(draft: Draft, *, momentum: int = 0, mean: int = 0) -> Term:
    """Describe the step. `momentum` and `mean` are those members, or 0 if there are none."""
    decay, l2 = decay_hints(draft, l2_first=True)
    keep = draft.setting("decay of v", draft.hints.beta2, *USUAL_DECAYS, 1.0)
    average = Average.of(keep)._replace(rate=1 - keep or 1.0)  # Adagrad keeps a plain sum.
    denominator_of = _denominator(draft, mean)

    # The quotient is added to the momentum if there is one, and otherwise to the weight.
    kept = draft.setting("momentum", draft.hints.momentum, *USUAL_DECAYS) if momentum else 1 - decay
    added = draft.new[momentum] - draft.old[momentum] * kept
    denominator = denominator_of(draft.new[_V], draft.new[mean])
    if mean:
        gradient, centre = first_moment(draft, mean, average, l2=l2, lerp_first=True)
    else:
        squared = (draft.new[_V] - draft.old[_V] * keep) / average.rate
        gradient = centre = root(maximum(squared, 0.0)) * sign(added) * (1.0 if momentum else -1.0)
    if draft.hints.lr is not None and draft.pick("hinted step size", True, False):
        size = 1.0 if momentum else -draft.hints.lr
    else:
        (size,) = draft.fit(added, [gradient / denominator], draft.size(momentum))
    if not mean:
        gradient = _stored_gradient(draft, added * denominator / size, l2, momentum)

    v = second_moment(draft, _V, average, gradient)
    pull = Pull(size, gradient, denominator_of(v, centre))
    if momentum:
        direction = draft.fix(momentum, add(draft, draft.old[momentum] * kept, pull))
        if draft.hints.lr is not None and draft.pick("hinted momentum step", True, False):
            size = -draft.hints.lr
        else:
            decay, size = fitted(draft, direction)
        pull = Pull(size, direction)
    step_weight(draft, decay, pull)
    return draft.term()


def _denominator(draft: Draft, mean: int) -> Callable[[Expression, Expression], Expression]:
    """Return a function from `v` and the average gradient to what the gradient is divided by."""
    known = [] if draft.hints.eps is None else [draft.hints.eps]
    choices = [(eps, inside) for eps in known or (1e-8, 1e-7, 1e-10) for inside in (False, True)]
    eps, inside = draft.pick("eps", *choices)

    def denominator(v: Expression, centre: Expression) -> Expression:
        variance = fma(centre * -1.0, centre, v) if mean else v
        return root(variance + eps) if inside else root(variance) + eps

    return denominator


def _stored_gradient(draft: Draft, estimate: Expression, l2: float, moved: int) -> Expression:
    """Store the gradient that the change in member `moved` implies, as precisely as pays."""
    bare = estimate - draft.old[0] * l2 if l2 else estimate
    mantissa_bits, scale = draft.pick(GRADIENT_BITS, 17, 7, 10, 15, 19, 21, 23), 0.0
    if mantissa_bits <= 15:
        scale = draft.scale(bare, draft.size(moved) * draft.values(root(draft.new[_V])))
        draft.shortness = Shortness(scale or 1.0, mantissa_bits)
    scale = scale or 1.0
    gradient = draft.short(bare / scale, root(draft.old[_V]) * 64.0, mantissa_bits) * scale
    return with_l2(draft, gradient, l2) if l2 else gradient
