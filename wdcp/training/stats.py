"""What saving costs, why, and so how often to do it."""

import logging
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, replace
from statistics import fmean

from wdcp.codec.encoder import PartEncoder
from wdcp.codec.predictors.plain import DIFFERENCE, WHOLE
from wdcp.training.adapters.base import OptimizerSpec

# The first saves compile kernels and fault in buffers, which says nothing of the later ones.
_WARM_UP_SAVES = 3
# A whole default chain, so that the cost of its base is counted once.
_REMEMBERED = 17
_SLOWING_SHARE, _SLOWING_SECONDS = 0.1, 1.0

logger = logging.getLogger("wdcp")


@dataclass(frozen=True)
class Stats:
    """The saves that this `Checkpointer` has made durable. `docs/api.md` explains each field."""

    saves: int = 0
    state_bytes: int = 0
    sent_bytes: int = 0
    stored_bytes: int = 0
    ratio: float = 0.0
    stall_seconds: float = 0.0
    lag_seconds: float = 0.0
    lag_steps: int = 0
    every: int = 1
    why_not_predicted: str | None = None


@dataclass(frozen=True)
class Costs:
    """In seconds. Storing happens in the background, and is dearer without prediction."""

    step: float
    copy: float
    store_consecutive: float
    store_apart: float


def shortest_interval(costs: Costs, overhead: float) -> int:
    """The fewest steps between saves that keeps the loop's wait within `overhead` of its work."""

    def steps_needed(store: float) -> int:
        # The loop waits for the copy, and for whatever storing the steps in between do not hide.
        seconds = max(costs.copy / overhead, (costs.copy + store) / (1 + overhead))
        return math.ceil(seconds / max(costs.step, 1e-9))

    if steps_needed(costs.store_consecutive) <= 1:
        return 1
    return max(2, steps_needed(costs.store_apart))


class StatsRecorder:
    """`note_stored` is called from the background, and the rest from the training thread."""

    def __init__(self) -> None:
        self._totals = Stats()
        self._saved_bytes = 0
        self._started, self._stalled, self._waited = 0, 0.0, 0.0
        self._warm_since, self._warned = 0.0, False
        self._steps, self._copies = (deque[float](maxlen=_REMEMBERED) for _ in range(2))
        self._stores = {consecutive: deque[float](maxlen=_REMEMBERED) for consecutive in (0, 1)}

    def stats(self, lag_steps: int, every: int) -> Stats:
        stall = self._stalled / max(self._started, 1)
        return replace(self._totals, stall_seconds=stall, lag_steps=lag_steps, every=every)

    def note_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def note_save(self, *, waited: float, copied: float) -> None:
        self._started += 1
        self._stalled += waited + copied
        if self._started <= _WARM_UP_SAVES:
            self._warm_since = time.perf_counter()
            return
        self._copies.append(copied)
        self._waited += waited
        share = self._waited / (time.perf_counter() - self._warm_since)
        if not self._warned and self._waited > _SLOWING_SECONDS and share > _SLOWING_SHARE:
            self._warned = True
            logger.warning(
                "Training spends %.0f%% of its time waiting for earlier saves to be stored. "
                "Save less often, or give wdcp more cores or a faster store.",
                100 * share,
            )

    def note_late_copy(self, waited: float) -> None:
        self._stalled += waited
        if self._copies:
            self._copies[-1] += waited

    def note_stored(
        self, part: PartEncoder, stored: int, seconds: float, gap: int, why_not: str | None
    ) -> None:
        totals, state_bytes = self._totals, part.snapshot.nbytes
        if totals.saves >= _WARM_UP_SAVES:
            self._stores[gap <= 1].append(seconds)
        self._saved_bytes += state_bytes
        self._totals = Stats(
            saves=totals.saves + 1,
            state_bytes=state_bytes,
            sent_bytes=totals.sent_bytes + part.size,
            stored_bytes=totals.stored_bytes + stored,
            ratio=self._saved_bytes / (totals.stored_bytes + stored),
            lag_seconds=seconds,
            why_not_predicted=why_not,
        )

    def interval(self, overhead: float) -> int:
        """Every step, until there is a measurement to go by."""
        apart, consecutive = (list(self._stores[side]) for side in (0, 1))
        if not (self._steps and self._copies and (apart or consecutive)):
            return 1
        stores = fmean(consecutive or apart), fmean(apart or consecutive)
        return shortest_interval(Costs(fmean(self._steps), fmean(self._copies), *stores), overhead)


def why_not_predicted(part: PartEncoder, stepped: list[OptimizerSpec]) -> str | None:
    """The reason that covers the most bytes, or None if most of what changed was predicted."""
    if not part.past.parent:
        return "The last save was a base."
    by_name = {name: one for one in stepped for name in one.names}
    reasons: Counter[str | None] = Counter()
    for pieces, written in part.written.items():
        share = sum(piece.nbytes for piece in pieces) / len(part.chunks[pieces])
        for record in written.values():
            if any(term.predictor not in (WHOLE.name, DIFFERENCE.name) for term in record.recipe):
                reasons[None] += round(share)
            elif pieces in part.predictions:
                reasons[_NO_MATCH] += round(share)
            elif one := by_name.get(pieces[0].name):
                update, old = part.snapshot.bundles[pieces].update, part.past.arrays.get(pieces)
                if update and not (old and old.update and update.may_follow(old.update)):
                    reasons[_NOT_CONSECUTIVE] += round(share)
                else:
                    reasons[_unsupported(one, "/".join(piece.dtype for piece in pieces))] += round(
                        share
                    )
            elif not stepped:
                reasons["The state holds no torch optimizer."] += round(share)
    return max(reasons, key=reasons.__getitem__, default=None)


_NOT_CONSECUTIVE = "The last two saves were not exactly one optimizer step apart."
_NO_MATCH = "The values did not move as one step of the optimizer would have moved them."


def _unsupported(stepped: OptimizerSpec, dtypes: str) -> str:
    if not stepped.weight:
        return f"The weights that {stepped.kind} steps are not in the state."
    if stepped.update:
        return f"There is no predictor for {stepped.kind} on {dtypes}."
    return f"There is no predictor for {stepped.kind}, only for Adam, AdamW and SGD with momentum."
