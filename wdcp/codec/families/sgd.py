"""SGD with momentum `m`, ordinary or Nesterov's."""

from wdcp.codec.families.draft import Draft
from wdcp.codec.families.expressions import Expression, fma, wide
from wdcp.codec.families.moments import Average, first_moment, pick_decay
from wdcp.codec.families.weights import Pull, decay_hints, fitted, step_weight
from wdcp.codec.predictors.base import Shortness
from wdcp.codec.predictors.sgd import SGD, SGD_SHORT, Constants
from wdcp.format.part import Term

_M = 1


def sgd(draft: Draft) -> Term:
    decay, l2 = decay_hints(draft, l2_first=True)
    nesterov = draft.pick("nesterov", False, True)
    average = momentum(draft, _fit_nesterov(draft) if nesterov else None)
    gradient, m = first_moment(draft, _M, average, l2=l2)
    direction = _looking_ahead(draft, average.keep, gradient, m) if nesterov else m
    if draft.hints.lr is not None and draft.pick("hinted step size", True, False):
        size = -draft.hints.lr
    else:
        decay, size = fitted(draft, direction)
    step_weight(draft, decay, Pull(size, direction))

    if draft.dtypes != SGD.dtypes or decay or not draft.rounds_by_default():
        return draft.term()
    constants = Constants(*average, size, nesterov, l2, *(draft.shortness or Shortness()))
    return draft.compiled(SGD_SHORT if draft.shortness else SGD, constants)


def momentum(draft: Draft, fitted_decay: float | None = None) -> Average:
    """Choose the rule for the momentum, which is a sum of the gradients or their average."""
    hints = draft.hints
    average = Average.of(pick_decay(draft, _M, hints.momentum, hints.beta1, fitted_decay))
    as_sum = average._replace(rate=Average.of(hints.dampening or 0.0).rate)
    return draft.pick("sum or average", as_sum, average)


def _fit_nesterov(draft: Draft) -> float | None:
    """Fit a decay that has no hint. The weight moves along `(1 + decay) * m - decay * old m`."""
    if draft.hints.momentum is not None:
        return None
    _, of_new, of_old = fitted(draft, draft.new[_M], draft.old[_M])
    decay = round(-of_old / (of_new + of_old or 1), 3)
    return decay if 0 < decay < 1 else None


def _looking_ahead(draft: Draft, keep: float, gradient: Expression, m: Expression) -> Expression:
    ways = fma(keep, m, gradient), m * keep + gradient, wide(1, gradient, keep, m)
    return draft.stored(draft.rounding("looking ahead", *ways), _M)
