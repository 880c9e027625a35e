"""Lion and Signum: each weight moves by the sign of a mix of its gradient and its momentum."""

from wdcp.codec.families.draft import Draft
from wdcp.codec.families.expressions import sign
from wdcp.codec.families.moments import USUAL_DECAYS, Average, first_moment, pick_decay
from wdcp.codec.families.weights import Pull, decay_hints, fitted, step_weight
from wdcp.format.part import Term

_M = 1


def lion(draft: Draft) -> Term:
    hints = draft.hints
    beta2 = pick_decay(draft, _M, hints.beta2, hints.momentum, hints.beta1)
    gradient, _ = first_moment(draft, _M, Average.of(beta2))
    beta1 = draft.setting("beta1", hints.beta1, hints.momentum, *USUAL_DECAYS)
    direction = sign(draft.stored(draft.old[_M] * beta1, _M) + gradient * (1 - beta1))
    if hints.lr is not None and draft.pick("hinted step size", True, False):
        decay, size = decay_hints(draft)[0], -hints.lr
    else:
        # The weights show the signs, so this fit holds even while the betas are still wrong.
        decay, size = fitted(draft, sign(draft.old[0] - draft.new[0]))
    step_weight(draft, decay, Pull(size, direction))
    return draft.term()
