"""Working out, once per optimizer and save, the constants of the step that was taken."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from wdcp.codec.choice import Sample
from wdcp.codec.predictors.adam import ADAM, ADAM_SHORT, Constants
from wdcp.codec.predictors.gradient import find_scale
from wdcp.codec.snapshot import AdamUpdate, Arrays
from wdcp.format.part import Pieces, Recipe, Term

_MANTISSA_BITS = (7, 10, 15)
_SAMPLED_BUNDLES = 8
_CLEAREST = 32


@dataclass(frozen=True)
class _Reading:
    """What a save does not tell us of a step. With no scale, the gradients are not short."""

    # A scheduler stepped after the optimizer leaves the step's settings in the earlier save.
    settings_from_old: bool
    scale: float = 0.0
    mantissa_bits: int = _MANTISSA_BITS[1]


def predicted_recipes(
    old: dict[Pieces, Arrays], new: dict[Pieces, Arrays]
) -> dict[Pieces, list[Recipe]]:
    """Candidate recipes, likeliest first, for each bundle that is one optimizer step on."""
    steps: dict[int, dict[Pieces, tuple[AdamUpdate, AdamUpdate]]] = defaultdict(dict)
    for pieces, arrays in new.items():
        before, after = old[pieces].update if pieces in old else None, arrays.update
        fits = tuple(piece.dtype for piece in pieces) == ADAM.dtypes and pieces[0].elements
        if fits and before and after and after.step == before.step + 1:
            steps[after.optimizer][pieces] = before, after
    recipes: dict[Pieces, list[Recipe]] = {}
    for updates in steps.values():
        by_size = sorted(updates, key=lambda pieces: -pieces[0].elements)
        alike = [pieces for pieces in by_size if updates[pieces] == updates[by_size[0]]]
        sample = Sample.pool(
            [Sample.take(old[one].words, new[one].words, 64) for one in alike[:_SAMPLED_BUNDLES]]
        )
        reading = _calibrate(sample, *updates[by_size[0]])
        recipes |= {pieces: _recipes(*pair, reading) for pieces, pair in updates.items()}
    return recipes


def _calibrate(sample: Sample, before: AdamUpdate, after: AdamUpdate) -> _Reading:
    def cost(reading: _Reading) -> float:
        return sample.cost(_recipes(before, after, reading)[0])

    full = min(_Reading(True), _Reading(False), key=cost)
    scale = find_scale(_clearest_gradients(sample, _constants(before, after, full)))
    if not scale:
        return full
    short = min((replace(full, scale=near) for near in _neighbours(scale)), key=cost)
    return min(*(replace(short, mantissa_bits=bits) for bits in _MANTISSA_BITS), full, key=cost)


def _clearest_gradients(sample: Sample, k: Constants) -> np.ndarray:
    """The gradients that are largest beside their moments, and so lose least to rounding."""
    with np.errstate(all="ignore"):
        p0, m0, m1 = (
            words.view(np.float32).astype(np.float64)
            for words in (sample.old[0], sample.old[1], sample.new[1])
        )
        gradients = m0 + (m1 - m0) / np.float32(k.rate1) - k.l2 * p0
        clarity = np.nan_to_num(np.abs(gradients) / (np.abs(m0) + np.abs(m1)))
        clearest: np.ndarray = gradients[np.argsort(-clarity)[:_CLEAREST]].astype(np.float32)
    return clearest


def _neighbours(scale: float) -> Iterator[float]:
    """The scale was read off rounded values, so the true one may be a few floats away."""
    for ulps in sorted(range(-5, 6), key=abs) if scale != 1 else [0]:
        yield scale + ulps * 2**-23


@lru_cache(maxsize=256)
def _recipes(before: AdamUpdate, after: AdamUpdate, reading: _Reading) -> list[Recipe]:
    with np.errstate(all="ignore"):
        constants = np.array(_constants(before, after, reading), np.float32).tobytes()
    predictors = (ADAM_SHORT, ADAM) if reading.scale else (ADAM,)
    return [(Term(predictor.name, (0, 1, 2), constants),) for predictor in predictors]


def _constants(before: AdamUpdate, after: AdamUpdate, reading: _Reading) -> Constants:
    used = before if reading.settings_from_old else after
    # As NumPy floats, absurd settings give infinities and NaN, not exceptions.
    with np.errstate(all="ignore"):
        beta1, beta2, lr = np.array([used.beta1, used.beta2, used.lr], np.float64)
        root_bias = np.sqrt(1 - beta2**after.step)
        return Constants(
            rate1=1 - beta1,
            beta2=beta2,
            rate2=1 - beta2,
            shrink=1 - lr * used.weight_decay if used.decoupled else 1,
            step_size=-lr / (1 - beta1**after.step),
            root_bias=root_bias,
            eps=used.eps,
            headroom=4 - round(math.log2(root_bias)) if 0 < root_bias <= 1 else 4,
            l2=0 if used.decoupled else used.weight_decay,
            scale=reading.scale or 1,
            mantissa_bits=reading.mantissa_bits,
        )
