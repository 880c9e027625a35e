"""Which checkpoints stay. This only decides; the repository deletes."""

import math
from collections.abc import Sequence

from msgspec import structs

from wdcp.errors import MissingStepError
from wdcp.format.catalog import Best, Catalog, Checkpoint
from wdcp.history import plan


def retain(catalog: Catalog) -> Catalog:
    """Drop the checkpoints that no rule keeps, and the parts that only they needed."""
    settings, timeline = catalog.settings, catalog.timeline
    window, behind = timeline[-settings.window :], timeline[: -settings.window]
    # So that an exact one is left after any rollback within the window.
    exact = [one for one in (*behind, window[0]) if one.exact][-1:]
    kept = {one.id for one in (*window, *exact, *best(timeline, settings.keep_best))}
    kept |= {one.id for one in catalog.checkpoints if one.pinned or one.saves_until_expiry}
    bases = {
        one.step: one.id for one in behind if one.id not in kept and not plan.replay(catalog, one)
    }
    older = thin(list(bases), settings.keep_older, window[0].step, window[-1].step)
    kept |= {bases[step] for step in older}

    checkpoints = tuple(one for one in catalog.checkpoints if one.id in kept)
    chained = plan.chained_parts(catalog, checkpoints)
    needed = plan.needed_parts(catalog, checkpoints)
    parts = {
        # A part that is only pointed into needs nothing itself.
        name: entry if name in chained else structs.replace(entry, parent=None, sources=())
        for name, entry in catalog.parts.items()
        if name in needed
    }
    return structs.replace(catalog, checkpoints=checkpoints, parts=parts)


def best(timeline: Sequence[Checkpoint], rule: Best) -> list[Checkpoint]:
    """The best by a metric, best first. NaN never counts, and a tie goes to the earlier step."""
    metric, mode, count = rule
    scored = [one for one in timeline if not math.isnan(one.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda one: one.metrics[metric], reverse=mode == "max")[:count]


def find_best(catalog: Catalog, *, exact: bool) -> Checkpoint:
    """The best checkpoint by the run's own `keep_best`."""
    metric, mode, _ = catalog.settings.keep_best
    hint = "`wdcp list` shows each step's metrics; name one with --step."
    if not metric:
        raise MissingStepError(f"The run was saved without keep_best, so none is best. {hint}")
    candidates = [one for one in catalog.timeline if one.exact or not exact]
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
    """A multiple of `keep_every` is one, and so is the first save after a multiple was skipped."""
    if not keep_every:
        return False
    previous = max(step - 1, 0) if previous is None else previous
    return step // keep_every > previous // keep_every
