"""Decides which checkpoints a run keeps. The repository does the deleting."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from msgspec import structs

from wdcp.errors import MissingStepError
from wdcp.format.catalog import Best, Catalog, Checkpoint
from wdcp.history import plan


def retain(catalog: Catalog, suspects: Iterable[str] | None = None) -> Catalog:
    """Drop the checkpoints that no rule keeps, and the parts that only they needed.

    `suspects` are the only parts that may be unneeded already, such as a replaced checkpoint's.
    Naming them spares a save from following the chains of all of a run's pins.
    """
    if not (timeline := catalog.timeline):
        return catalog
    window = timeline[-catalog.settings.window :]
    if expired := _expired(catalog, timeline, window):
        ids = {ckpt.id for ckpt in expired}
        checkpoints = tuple([ckpt for ckpt in catalog.checkpoints if ckpt.id not in ids])
        catalog = structs.replace(catalog, checkpoints=checkpoints)
    released = [part for ckpt in expired for part in ckpt.parts]
    released += catalog.parts if suspects is None else suspects
    return _drop_unneeded(catalog, released, window)


def _expired(
    catalog: Catalog, timeline: Sequence[Checkpoint], window: Sequence[Checkpoint]
) -> list[Checkpoint]:
    settings = catalog.settings
    # Keep an exact checkpoint that no rollback within the window can abandon.
    exact = _last(timeline[: len(timeline) - len(window) + 1], lambda ckpt: ckpt.exact)
    kept = {
        ckpt.id
        for ckpt in (*window, *exact, *best(timeline, settings.keep_best), *_last_finite(timeline))
    }
    others = [
        ckpt
        for ckpt in catalog.checkpoints
        if not (ckpt.pinned or ckpt.saves_until_expiry or ckpt.id in kept)
    ]
    # Bases from after a divergence must not push out those from before it.
    bases = {
        ckpt.step: ckpt.id
        for ckpt in others
        if not (ckpt.abandoned or ckpt.non_finite or plan.replay(catalog, ckpt))
    }
    steps = thin(list(bases), settings.keep_older, window[0].step, window[-1].step)
    older = {bases[step] for step in steps}
    return [ckpt for ckpt in others if ckpt.id not in older]


def _drop_unneeded(
    catalog: Catalog, released: Sequence[str], window: Sequence[Checkpoint]
) -> Catalog:
    """Drop those of the released parts, and of the parts they need, that no checkpoint needs."""
    # The window usually needs them all, including the very old part that holds frozen weights.
    chains, recent = plan.with_ancestors(catalog, released), plan.chained_parts(catalog, window)
    sources = plan.with_sources(catalog, chains) - plan.with_sources(catalog, recent)
    if not (doubtful := (chains - recent) | sources):
        return catalog
    chained = plan.chained_parts(catalog, _may_need(catalog, doubtful))
    needed, parts = plan.with_sources(catalog, chained), dict(catalog.parts)
    for name in doubtful - chained:
        if name in needed:
            # A part that is kept only for its reused chunks no longer needs its own dependencies.
            parts[name] = structs.replace(parts[name], parent=None, sources=())
        else:
            del parts[name]
    return structs.replace(catalog, parts=parts)


def _may_need(catalog: Catalog, parts: set[str]) -> list[Checkpoint]:
    """Select the checkpoints that could need these parts. A part needs only earlier ones."""
    later, unseen, names = set[str](), set(parts), reversed(catalog.parts)
    while unseen:
        later.add(name := next(names))
        unseen.discard(name)
    return [ckpt for ckpt in catalog.checkpoints if not later.isdisjoint(ckpt.parts)]


def _last_finite(timeline: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Select the checkpoints that a diverged run could be rolled back to.

    These are the last that may be finite, the last of those that is exact, and the last that is
    known to be finite. In a healthy run, other rules keep all three anyway.
    """
    return [
        *_last(timeline, lambda ckpt: not ckpt.non_finite),
        *_last(timeline, lambda ckpt: not ckpt.non_finite and ckpt.exact),
        *_last(timeline, lambda ckpt: bool(ckpt.finite)),
    ]


def _last(timeline: Sequence[Checkpoint], test: Callable[[Checkpoint], bool]) -> list[Checkpoint]:
    """Select the last checkpoint that passes the test, if any does."""
    return list(islice(filter(test, reversed(timeline)), 1))


def best(timeline: Sequence[Checkpoint], rule: Best) -> list[Checkpoint]:
    """Select the top checkpoints by a metric, best first. NaN is skipped; ties go to the older."""
    metric, mode, count = rule
    scored = (ckpt for ckpt in timeline if not math.isnan(ckpt.metrics.get(metric, math.nan)))
    top = heapq.nlargest if mode == "max" else heapq.nsmallest
    return top(count, scored, key=lambda ckpt: ckpt.metrics[metric]) if count else []


def find_best(catalog: Catalog, *, exact: bool) -> Checkpoint:
    """Find the best checkpoint by the run's `keep_best` setting."""
    metric, mode, _ = catalog.settings.keep_best
    hint = "`wdcp list` shows each step's metrics; name one with --step."
    if not metric:
        raise MissingStepError(f"The run was saved without keep_best, so none is best. {hint}")
    candidates = [ckpt for ckpt in catalog.timeline if ckpt.exact or not exact]
    if found := best(candidates, (metric, mode, 1)):
        return found[0]
    raise MissingStepError(f"No checkpoint has a number for {metric!r}. {hint}")


def thin(steps: Sequence[int], keep: int, window_start: int, newest: int) -> list[int]:
    """Keep `keep` of these steps, so that the gaps between them grow in proportion to their age."""
    steps = list(steps)
    while len(steps) > keep:
        ages = [newest - step + 1 for step in (0, *steps, window_start)]
        gaps_left = [older / newer for older, newer in zip(ages, ages[2:], strict=False)]
        del steps[gaps_left.index(min(gaps_left))]
    return steps


def is_milestone(step: int, previous: int | None, keep_every: int) -> bool:
    """Whether `step` is a multiple of `keep_every`, or the first save after a skipped multiple."""
    if not keep_every:
        return False
    previous = max(step - 1, 0) if previous is None else previous
    return step // keep_every > previous // keep_every
