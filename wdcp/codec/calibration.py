"""Infers the constants of the optimizer step between two saves, once for each optimizer."""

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
_PRECISE_GRADIENTS = 32


class _Step(NamedTuple):
    before: Update
    after: Update
    dtypes: tuple[str, ...]


class _Hypothesis(NamedTuple):
    """A guess at the details of a step that the two saves do not record."""

    # If a scheduler runs after the optimizer, the step used the earlier save's settings.
    settings_from_old: bool
    short: Shortness | None = None


def predictions(old: dict[Pieces, Arrays], new: dict[Pieces, Arrays]) -> dict[Pieces, list[Term]]:
    """List candidate terms, likeliest first, for bundles that are quantised or one step later."""
    found: dict[Pieces, list[Term]] = {}
    by_optimizer: dict[int, dict[Pieces, _Step]] = defaultdict(dict)
    for pieces, arrays in old.items():
        before, after = arrays.update, new[pieces].update
        if new[pieces].grids:
            found[pieces] = list(new[pieces].grids)
        elif before and after and type(before) is type(after) and after.may_follow(before):
            step = _Step(before, after, tuple(piece.dtype for piece in pieces))
            if pieces[0].elements and _terms(step, _Hypothesis(True)):
                by_optimizer[after.optimizer][pieces] = step
    for steps in by_optimizer.values():
        by_size = sorted(steps, key=lambda pieces: -pieces[0].elements)
        alike = [pieces for pieces in by_size if steps[pieces] == steps[by_size[0]]]
        sampled = alike[:_SAMPLED_BUNDLES]
        sample = Sample.pool([Sample.take(old[key].words, new[key].words, 64) for key in sampled])
        hypothesis = _calibrate(sample, steps[by_size[0]])
        for pieces, step in steps.items():
            terms = _terms(step, hypothesis)
            found[pieces] = terms + [
                term
                for member in range(len(terms[0].members), len(pieces))
                for term in derived.terms(member, step.dtypes, old[pieces].words, new[pieces].words)
            ]
    return found


def _calibrate(sample: Sample, step: _Step) -> _Hypothesis:
    def cost(hypothesis: _Hypothesis) -> float:
        return sample.cost((_terms(step, hypothesis)[0],))

    full = min(_Hypothesis(True), _Hypothesis(False), key=cost)
    used = step.before if full.settings_from_old else step.after
    if step.dtypes[0] != "float32" or not (scale := find_scale(_precise_gradients(sample, used))):
        return full
    # Compare scales at a short mantissa, since a longer one would hide a slightly wrong scale.
    near = (full._replace(short=Shortness(s, _MANTISSA_BITS[1])) for s in _neighbours(scale))
    scale = (min(near, key=cost).short or Shortness()).scale
    return min(*(full._replace(short=Shortness(scale, n)) for n in _MANTISSA_BITS), full, key=cost)


def _precise_gradients(sample: Sample, used: Update) -> np.ndarray:
    """Pick the gradients that are largest relative to their moments, so least hurt by rounding."""
    with np.errstate(all="ignore"):
        p0, m0, m1 = (
            words.view(np.float32).astype(np.float64)
            for words in (sample.old[0], sample.old[1], sample.new[1])
        )
        gradients = used.gradients(p0, m0, m1)
        precision = np.nan_to_num(np.abs(gradients) / (np.abs(m0) + np.abs(m1)))
        best: np.ndarray = gradients[np.argsort(-precision)[:_PRECISE_GRADIENTS]]
        return best.astype(np.float32)


def _neighbours(scale: float) -> Iterator[float]:
    """Yield the floats near `scale`. It was estimated from rounded values, so may be a bit off."""
    for ulps in sorted(range(-5, 6), key=abs) if scale != 1 else [0]:
        yield scale + ulps * 2**-23


@lru_cache(maxsize=256)
def _terms(step: _Step, hypothesis: _Hypothesis) -> list[Term]:
    used = step.before if hypothesis.settings_from_old else step.after
    shorts = dict.fromkeys((hypothesis.short, None))
    offered = filter(None, (step.after.term(used, step.dtypes[0], short) for short in shorts))
    return [
        term
        for term in offered
        if PREDICTORS[term.predictor].dtypes == step.dtypes[: len(term.members)]
    ]
