"""Working out, once per optimizer and save, the constants of the step that was taken."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wdcp.codec.choice import Sample
from wdcp.codec.predictors import PREDICTORS, derived
from wdcp.codec.predictors.base import Shortness, Update
from wdcp.codec.predictors.gradient import find_scale
from wdcp.codec.snapshot import Arrays
from wdcp.format.part import Pieces, Term

_MANTISSA_BITS = (7, 10, 15)
_SAMPLED_BUNDLES = 8
_CLEAREST = 32


class _Step(NamedTuple):
    before: Update
    after: Update
    dtypes: tuple[str, ...]


class _Reading(NamedTuple):
    """What two saves do not tell us of the step between them."""

    # A scheduler stepped after the optimizer leaves the step's settings in the earlier save.
    settings_from_old: bool
    short: Shortness | None = None


def predictions(old: dict[Pieces, Arrays], new: dict[Pieces, Arrays]) -> dict[Pieces, list[Term]]:
    """Candidate terms, likeliest first, for each bundle that is on grids or may be a step on."""
    found: dict[Pieces, list[Term]] = {}
    by_optimizer: dict[int, dict[Pieces, _Step]] = defaultdict(dict)
    for pieces, arrays in old.items():
        before, after = arrays.update, new[pieces].update
        if new[pieces].grids:
            found[pieces] = list(new[pieces].grids)
        elif before and after and type(before) is type(after) and after.may_follow(before):
            step = _Step(before, after, tuple(piece.dtype for piece in pieces))
            if pieces[0].elements and _terms(step, _Reading(True)):
                by_optimizer[after.optimizer][pieces] = step
    for steps in by_optimizer.values():
        by_size = sorted(steps, key=lambda pieces: -pieces[0].elements)
        alike = [pieces for pieces in by_size if steps[pieces] == steps[by_size[0]]]
        sample = Sample.pool(
            [Sample.take(old[one].words, new[one].words, 64) for one in alike[:_SAMPLED_BUNDLES]]
        )
        reading = _calibrate(sample, steps[by_size[0]])
        for pieces, step in steps.items():
            terms = _terms(step, reading)
            found[pieces] = terms + [
                term
                for member in range(len(terms[0].members), len(pieces))
                for term in derived.terms(member, step.dtypes, old[pieces].words, new[pieces].words)
            ]
    return found


def _calibrate(sample: Sample, step: _Step) -> _Reading:
    def cost(reading: _Reading) -> float:
        return sample.cost((_terms(step, reading)[0],))

    full = min(_Reading(True), _Reading(False), key=cost)
    used = step.before if full.settings_from_old else step.after
    if step.dtypes[0] != "float32" or not (scale := find_scale(_clearest_gradients(sample, used))):
        return full
    # Rounding to more bits than there are would hide a scale that is slightly wrong.
    near = (full._replace(short=Shortness(one, _MANTISSA_BITS[1])) for one in _neighbours(scale))
    scale = (min(near, key=cost).short or Shortness()).scale
    return min(*(full._replace(short=Shortness(scale, n)) for n in _MANTISSA_BITS), full, key=cost)


def _clearest_gradients(sample: Sample, used: Update) -> np.ndarray:
    """The gradients that are largest beside their moments, and so lose least to rounding."""
    with np.errstate(all="ignore"):
        p0, m0, m1 = (
            words.view(np.float32).astype(np.float64)
            for words in (sample.old[0], sample.old[1], sample.new[1])
        )
        gradients = used.gradients(p0, m0, m1)
        clarity = np.nan_to_num(np.abs(gradients) / (np.abs(m0) + np.abs(m1)))
        clearest: np.ndarray = gradients[np.argsort(-clarity)[:_CLEAREST]].astype(np.float32)
    return clearest


def _neighbours(scale: float) -> Iterator[float]:
    """The scale was read off rounded values, so the true one may be a few floats away."""
    for ulps in sorted(range(-5, 6), key=abs) if scale != 1 else [0]:
        yield scale + ulps * 2**-23


@lru_cache(maxsize=256)
def _terms(step: _Step, reading: _Reading) -> list[Term]:
    used = step.before if reading.settings_from_old else step.after
    shorts = dict.fromkeys((reading.short, None))
    offered = filter(None, (step.after.term(used, step.dtypes[0], short) for short in shorts))
    return [
        term
        for term in offered
        if PREDICTORS[term.predictor].dtypes == step.dtypes[: len(term.members)]
    ]
