"""Explaining why a save was not predicted, for `Stats.why_not_predicted`."""

from collections import Counter
from collections.abc import Sequence

from wdcp.codec.encoder import PartEncoder
from wdcp.codec.predictors.plain import DIFFERENCE, WHOLE
from wdcp.format.part import Pieces
from wdcp.training.adapters.base import OptimizerSpec


def why_not_predicted(part: PartEncoder, specs: Sequence[OptimizerSpec]) -> str | None:
    """Return the reason that covers the most bytes, or None if most changes were predicted."""
    if not part.parent_name:
        return "The last save was a base."
    by_name = {name: spec for spec in specs for name in spec.names}
    reasons: Counter[str | None] = Counter()
    for pieces, written in part.written.items():
        chunk_bytes = round(sum(piece.nbytes for piece in pieces) / len(part.chunks[pieces]))
        for chunk in written.values():
            if any(term.predictor not in (WHOLE.name, DIFFERENCE.name) for term in chunk.recipe):
                reasons[None] += chunk_bytes
            elif spec := by_name.get(pieces[0].name):
                reasons[_reason(part, pieces, spec)] += chunk_bytes
            elif not specs:
                reasons["The state holds no torch optimizer."] += chunk_bytes
    return max(reasons, key=reasons.__getitem__, default=None)


def _reason(part: PartEncoder, pieces: Pieces, spec: OptimizerSpec) -> str:
    if pieces in part.predictions:
        return "The values did not move as one step of the optimizer would have moved them."
    update, old = part.snapshot.bundles[pieces].update, part.parent.arrays.get(pieces)
    if update and not (old and old.update and update.may_follow(old.update)):
        return "The last two saves were not exactly one optimizer step apart."
    if not spec.weight:
        return f"The weights that {spec.kind} steps are not in the state."
    if spec.update:
        dtypes = "/".join(piece.dtype for piece in pieces)
        return f"There is no predictor for {spec.kind} on {dtypes}."
    return f"There is no predictor for {spec.kind}, only for Adam, AdamW and SGD with momentum."
