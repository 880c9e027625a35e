"""The last part of every step: the weight decays, and an update is added to it."""

from collections.abc import Callable
from typing import NamedTuple

from wdcp.codec.families.draft import Draft
from wdcp.codec.families.expressions import Expression, fma


class Pull(NamedTuple):
    """One part of an update: `size * direction`, over `denominator` if there is one."""

    size: float
    direction: Expression
    denominator: Expression | None = None


def decay_hints(draft: Draft, *, l2_first: bool = False) -> tuple[float, float]:
    """Return the fraction by which the weight decays, and its factor in the gradient (L2)."""
    lr, decay = draft.hints.lr or 0.0, draft.hints.weight_decay
    if not decay:
        return 0.0, 0.0
    kinds = [(lr * decay, 0.0), (0.0, decay)]
    return draft.pick("kind of decay", *(kinds[::-1] if l2_first else kinds), (0.0, 0.0))


def fitted(draft: Draft, *directions: Expression) -> list[float]:
    """Return the weight's decay, and how far it moved in each of these directions."""
    old, new = draft.old[0], draft.new[0]
    growth, *sizes = draft.fit(new - old, (old, *directions), draft.size(0))
    return [-growth, *sizes]


def step_weight(draft: Draft, decay: float, *pulls: Pull) -> None:
    """Code the weight as `(1 - decay) * weight` plus these pulls."""

    def pulled(weight: Expression) -> Expression:
        for pull in pulls:
            weight = add(draft, weight, pull)
        return weight

    def decayed_last(weight: Expression) -> Expression:
        for pull in pulls:  # The decay shrinks the update too, so that must start out larger.
            weight = add(draft, weight, pull._replace(size=pull.size / (1 - decay or 1)))
        return fma(-decay, weight, weight)

    orders: list[Callable[[Expression], Expression]] = [
        lambda weight: pulled(draft.stored(weight * (1 - decay), 0)),
        lambda weight: pulled(draft.stored(fma(-decay, weight, weight), 0)),
        lambda weight: weight + pulled(weight * -decay),
        decayed_last,
    ]
    draft.fix(0, (draft.rounding("decay", *orders) if decay else pulled)(draft.old[0]))


def add(draft: Draft, to: Expression, pull: Pull) -> Expression:
    size, direction, denominator = pull
    if denominator is None:
        apart = to + draft.stored(direction * size, 0)
        return draft.rounding("update", fma(size, direction, to), apart)
    return draft.rounding(
        "update",
        to + direction * size / denominator,  # `addcdiv_` on a CPU, and CUDA's fused kernel.
        fma(size, direction / denominator, to),  # `addcdiv_` on CUDA.
        to + direction / draft.stored(denominator / size, 0),  # With `capturable=True`.
        fma(size, draft.stored(direction / denominator, 0), to),
        to + draft.stored(draft.stored(direction / denominator, 0) * size, 0),
    )
