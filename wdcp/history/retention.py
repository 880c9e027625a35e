"""Decides which checkpoints a run keeps. The repository does the deleting."""

import math
from collections.abc import Sequence

from msgspec import structs

from wdcp.errors import MissingStepError
from wdcp.format.catalog import Best, Catalog, Checkpoint
from wdcp.history import plan


def retain(catalog: Catalog) -> Catalog:
    """Drop the checkpoints that no rule keeps, and the parts that only they needed."""
    settings, timeline = catalog.settings, catalog.timeline
    if not timeline:
        return catalog
    window, earlier = timeline[-settings.window :], timeline[: -settings.window]
    # Keep an exact checkpoint that no rollback within the window can abandon.
    exact = [ckpt for ckpt in (*earlier, window[0]) if ckpt.exact][-1:]
    kept = {ckpt.id for ckpt in (*window, *exact, *best(timeline, settings.keep_best))}
    kept |= {ckpt.id for ckpt in catalog.checkpoints if ckpt.pinned or ckpt.saves_until_expiry}
    kept |= {ckpt.id for ckpt in _last_finite(timeline)}
    # Bases from after a divergence must not push out those from before it.
    bases = {
        ckpt.step: ckpt.id
        for ckpt in earlier
        if ckpt.id not in kept and not ckpt.non_finite and not plan.replay(catalog, ckpt)
    }
    older = thin(list(bases), settings.keep_older, window[0].step, window[-1].step)
    kept |= {bases[step] for step in older}

    checkpoints = tuple(ckpt for ckpt in catalog.checkpoints if ckpt.id in kept)
    chained = plan.chained_parts(catalog, checkpoints)
    needed = plan.needed_parts(catalog, checkpoints)
    parts = {
        # A part that is kept only for its reused chunks no longer needs its own dependencies.
        name: entry if name in chained else structs.replace(entry, parent=None, sources=())
        for name, entry in catalog.parts.items()
        if name in needed
    }
    return structs.replace(catalog, checkpoints=checkpoints, parts=parts)


def _last_finite(timeline: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Select the checkpoints that a diverged run could be rolled back to.

    These are the last that may be finite, the last of those that is exact, and the last that is
    known to be finite. In a healthy run, other rules keep all three anyway.
    """
    candidates = [ckpt for ckpt in timeline if not ckpt.non_finite]
    exact = [ckpt for ckpt in candidates if ckpt.exact]
    checked = [ckpt for ckpt in candidates if ckpt.finite]
    return candidates[-1:] + exact[-1:] + checked[-1:]


def best(timeline: Sequence[Checkpoint], rule: Best) -> list[Checkpoint]:
    """Select the top checkpoints by a metric, best first. NaN is skipped; ties go to the older."""
    metric, mode, count = rule
    scored = [ckpt for ckpt in timeline if not math.isnan(ckpt.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda ckpt: ckpt.metrics[metric], reverse=mode == "max")[:count]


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
