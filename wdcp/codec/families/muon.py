"""Muon, and any other optimizer whose update is a short float times a constant.

Muon's update comes from matrix products in bfloat16. Those are not repeated here: the update is
stored, which takes about half the bits of the weight's change.
"""

import math

from wdcp.codec.families.draft import Draft
from wdcp.codec.families.moments import first_moment
from wdcp.codec.families.sgd import momentum
from wdcp.codec.families.weights import Pull, step_weight
from wdcp.format.part import Term

_M = 1


def muon(draft: Draft) -> Term:
    first_moment(draft, _M, momentum(draft))
    return short_update(draft)


def short_update(draft: Draft) -> Term:
    lr, weight_decay = draft.hints.lr or 0.0, draft.hints.weight_decay or 0.0
    rows, columns = max((*draft.observed.shape, 1)[0], 1), math.prod(draft.observed.shape[1:]) or 1
    # Implementations scale the learning rate by the matrix's shape, in one of these ways.
    factors = math.sqrt(max(1, rows / columns)), 0.2 * math.sqrt(max(rows, columns)), 1.0
    # A size or a decay that is wrong hides whether the other is right, so they are picked together.
    size, decay = draft.pick(
        "size and decay",
        *((lr * factor, lr * weight_decay) for factor in factors),
        *((lr * factor, lr * factor * weight_decay) for factor in factors[:2]),
        (1.0, lr * weight_decay),
        (0.0, lr * weight_decay),
        (0.0, 0.0),
    )
    moved = draft.new[0] - draft.old[0] * (1 - decay)
    estimate = moved / (size := size or draft.scale(moved, draft.size(0)) or 1.0)
    update = draft.short(estimate, draft.ceiling(estimate), draft.pick("update bits", 7, 10))
    step_weight(draft, decay, Pull(size, update))
    return draft.term()
