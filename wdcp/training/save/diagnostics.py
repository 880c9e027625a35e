"""Explaining why a save was not predicted, for `Stats.why_not_predicted`."""

from collections import Counter
from collections.abc import Sequence

from wdcp.codec.encoder import PartEncoder
from wdcp.codec.predictors.formula import SIZES
from wdcp.codec.predictors.plain import DIFFERENCE, WHOLE
from wdcp.format.part import Pieces
from wdcp.training.adapters.base import OptimizerSpec

_PLAIN = WHOLE.name, DIFFERENCE.name
_FEW_ELEMENTS = 64


def why_not_predicted(part: PartEncoder, specs: Sequence[OptimizerSpec]) -> str | None:
    """Return the reason that covers the most bytes, or None if most changes were predicted."""
    if not part.parent_name:
        return "The last save was a base."
    planned = (part.snapshot.bundles[pieces].words for pieces in part.predictions.recipes)
    if 2 * sum(array.nbytes for words in planned for array in words) > part.state_bytes:
        return None
    by_name = {name: spec for spec in specs for name in spec.names}
    reasons: Counter[str | None] = Counter()
    for pieces, written in part.written.items():
        chunk_bytes = round(sum(piece.nbytes for piece in pieces) / len(part.chunks[pieces]))
        explained = pieces not in part.predictions.unexplained
        for chunk in written.values():
            if explained and any(term.predictor not in _PLAIN for term in chunk.recipe):
                reasons[None] += chunk_bytes
            elif spec := by_name.get(pieces[0].name):
                reasons[_reason(part, pieces, spec)] += chunk_bytes
            elif not specs:
                reasons["The state holds no optimizer that wdcp can look into."] += chunk_bytes
    return max(reasons, key=reasons.__getitem__, default=None)


def _reason(part: PartEncoder, pieces: Pieces, spec: OptimizerSpec) -> str:
    hints, old = part.snapshot.bundles[pieces].hints, part.parent.arrays.get(pieces)
    if not spec.weight:
        return f"The weights that {spec.kind} steps are not in the state."
    if not hints or (spec.state and not hints.keys):
        return f"{spec.kind} keeps state that does not have the shape of its weights."
    if not spec.state:
        return f"{spec.kind} keeps no momentum, or any other state that shows what it did."
    for piece in pieces[:2]:
        if piece.dtype not in SIZES:
            return f"There is no predictor for {spec.kind} on {piece.dtype}."
    if not (old and old.hints):
        return f"The save before the last did not hold the state of {spec.kind}."
    if not hints.may_follow(old.hints):
        return "The last two saves were not exactly one optimizer step apart."
    if pieces not in part.predictions.unexplained or pieces[0].elements < _FEW_ELEMENTS:
        return "The tensors are so small, or changed so little, that a prediction saves nothing."
    if any(piece.dtype == "bfloat16" for piece in pieces) and hints.step is not None:
        return f"No predictor fits {spec.kind} in bfloat16, where rounding hides much of a step."
    if hints.step is None:
        return (
            f"Either the last two saves were not exactly one optimizer step apart, which "
            f"{spec.kind} does not count, or it is of no family that wdcp can predict."
        )
    return (
        f"The values did not move as in one step of any optimizer that wdcp can predict. Either "
        f"{spec.kind} is of another family, or something else changes them too."
    )
