"""Adam and its relatives: AdamW, AMSGrad, RAdam, NAdam and any other that changes its step size.

They keep averages `m` of the gradient and `v` of its square, and move the weight by a mix of `m`
and the gradient over the root of `v`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdcp.codec.families.draft import Draft
from wdcp.codec.families.expressions import Expression, fma, maximum, root
from wdcp.codec.families.moments import Average, first_moment, second_moment
from wdcp.codec.families.weights import Pull, decay_hints, fitted, step_weight
from wdcp.codec.predictors.adam import ADAM, ADAM_BFLOAT16, ADAM_SHORT, Constants
from wdcp.codec.predictors.base import Shortness
from wdcp.format.part import Term

_M, _V, _MAX_V = 1, 2, 3


class _Sizes(NamedTuple):
    """The weight moves by `(of_m * m + of_gradient * g) / (sqrt(v) / root_bias + eps)`."""

    decay: float
    of_m: float
    eps: float
    root_bias: float = 1.0
    of_gradient: float = 0.0


def amsgrad(draft: Draft) -> Term:
    return adam(draft, keeps_maximum=True)


def adam(draft: Draft, *, keeps_maximum: bool = False) -> Term:
    first, second = _averages(draft)
    decay, l2 = decay_hints(draft)
    root_bias = np.sqrt(1 - second.keep ** (draft.observed.after.step or math.inf))
    # A gradient is rarely more than 16 times the root of `v`, once that is corrected for bias.
    headroom = 4 - round(math.log2(root_bias)) if 0 < root_bias <= 1 else 4
    ceiling = root(draft.old[_V]) * 2.0**headroom
    gradient, m = first_moment(draft, _M, first, l2=l2, ceiling=ceiling, lerp_first=True)
    v = second_moment(draft, _V, second, gradient)
    if keeps_maximum:
        v = draft.fix(_MAX_V, maximum(draft.old[_MAX_V], v))

    sizes = draft.pick(
        "step size",
        *_from_hints(draft, first.keep, second.keep, decay),
        lambda: _fit_sizes(draft, v, m),
        lambda: _fit_sizes(draft, v, m, gradient),
    )()
    step_weight(draft, sizes.decay, *_pulls(draft, sizes, gradient, m, v))

    predictor = ADAM_SHORT if draft.shortness else ADAM
    predictor = ADAM_BFLOAT16 if draft.dtypes == ADAM_BFLOAT16.dtypes else predictor
    if draft.dtypes != predictor.dtypes or sizes.of_gradient or not draft.rounds_by_default():
        return draft.term()
    constants = Constants(
        *(first.rate, second.keep, second.rate, 1 - sizes.decay, sizes.of_m, sizes.root_bias),
        *(sizes.eps, headroom, l2, *(draft.shortness or Shortness()), draft.is_fused()),
    )
    return draft.compiled(predictor, constants)


def _averages(draft: Draft) -> tuple[Average, Average]:
    beta1, beta2 = draft.hints.beta1, draft.hints.beta2
    if beta1 is not None and beta2 is not None and draft.pick("hinted betas", True, False):
        return Average.of(beta1), Average.of(beta2)
    # With the gradient written in terms of the old and new `m`, the new `v` is linear in these.
    m0, m1 = draft.old[_M], draft.new[_M]
    features = draft.old[_V], m1 * m1, m1 * m0, m0 * m0
    beta2, of_square, of_product, _ = draft.fit(draft.new[_V], features, draft.size(_V))
    return Average.of(_tidy(-of_product / (2 * of_square))), Average.of(_tidy(beta2))


def _tidy(beta: float) -> float:
    """Most betas are round numbers, which a fit only approximates."""
    rounded = round(beta, 4)
    return rounded if abs(rounded - beta) < 2e-6 else beta


def _from_hints(
    draft: Draft, beta1: float, beta2: float, decay: float
) -> list[Callable[[], _Sizes]]:
    """List the ways to get Adam's own step size from the settings, if they are known."""
    lr, eps, step = draft.hints.lr, draft.hints.eps, draft.observed.after.step
    if lr is None or eps is None or step is None:
        return []

    def sizes(floats: Any, *, inverted: bool = False) -> _Sizes:
        bias1, bias2 = (1 - floats(np.float64(floats(beta)) ** step) for beta in (beta1, beta2))
        size = 1 / (bias1 / floats(lr)) if inverted else floats(lr) / bias1
        return _Sizes(decay, -np.float64(size), eps, np.float64(np.sqrt(bias2)))

    def as_in_paper() -> _Sizes:
        """Put both bias corrections into the step size, which changes the meaning of `eps`."""
        usual = sizes(np.float64)
        return usual._replace(of_m=usual.of_m * usual.root_bias, root_bias=1.0)

    # CUDA's fused and capturable kernels work these out in float32.
    on_device = partial(sizes, np.float32)
    return [partial(sizes, np.float64), on_device, partial(on_device, inverted=True), as_in_paper]


def _fit_sizes(draft: Draft, v: Expression, *directions: Expression) -> _Sizes:
    """Fit the step sizes. The bias corrections cannot be told apart from them and from `eps`."""
    weight, moved, root_v = draft.old[0], draft.new[0] - draft.old[0], root(v)
    # Multiplying the step by its denominator makes it linear in `eps` too.
    features = moved, weight * root_v, weight, *directions
    noise = draft.size(0) * (draft.values(root_v) + 1e-8)
    eps = max(1e-30, -draft.fit(moved * root_v, features, noise)[0])
    decay, of_m, *of_gradient = fitted(draft, *(one / (root_v + eps) for one in directions))
    return _Sizes(decay, of_m, eps, 1.0, *of_gradient)


def _pulls(
    draft: Draft, sizes: _Sizes, gradient: Expression, m: Expression, v: Expression
) -> list[Pull]:
    def stored(value: Expression) -> Expression:
        return draft.stored(value, _V)

    corrected = stored(root(v))
    if sizes.root_bias != 1:
        corrected = draft.rounding(
            "root",
            corrected / sizes.root_bias,
            corrected * float(1 / np.float32(sizes.root_bias)),  # How CUDA divides by a number.
            root(stored(v / sizes.root_bias**2)),
        )
    denominator = stored(stored(corrected) + sizes.eps)
    if not sizes.of_gradient:
        return [Pull(sizes.of_m, m, denominator)]
    return draft.rounding(
        "nesterov",
        [Pull(sizes.of_gradient, gradient, denominator), Pull(sizes.of_m, m, denominator)],
        [Pull(1.0, fma(sizes.of_gradient, gradient, m * sizes.of_m), denominator)],
    )
