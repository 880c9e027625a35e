"""Chooses a bundle's recipe by estimating the size of each candidate on a sample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from wdcp.codec.chunks import estimate
from wdcp.codec.predictors import plain, predictor_of
from wdcp.format.dtypes import Words
from wdcp.format.part import RAW, Recipe, Term

# Bundles up to this size are stored raw, since a stream's overhead would exceed any saving.
_TINY_BYTES = 128
# A delta must save a tenth of the size. Otherwise it is not worth the slower restore.
_WORTHWHILE = 0.9
# If a prediction shrinks the data to this fraction, the plain predictors are not tried.
_GOOD_ENOUGH = 1 / 3


@dataclass(frozen=True)
class Sample:
    old: list[Words]
    new: list[Words]

    @classmethod
    def take(cls, old: Sequence[Words], new: Sequence[Words], size: int) -> Self:
        # An odd stride avoids sampling the same column of a matrix again and again.
        stride = min(array.size for array in new) // size | 1
        return cls(*([array[::stride].copy() for array in side] for side in (old, new)))

    @classmethod
    def pool(cls, samples: Sequence[Self]) -> Self:
        sides = ([sample.old for sample in samples], [sample.new for sample in samples])
        return cls(*([np.concatenate(same) for same in zip(*side, strict=True)] for side in sides))

    def cost(self, recipe: Recipe) -> float:
        return estimate(recipe, self.old, self.new)


def whole(words: Sequence[Words], members: Iterable[int]) -> Recipe:
    return tuple(_whole(member, plain.ceiling(words[member])) for member in members)


@cache
def _whole(member: int, ceiling: int) -> Term:
    return plain.WHOLE.term([ceiling], [member])


@cache
def _difference(members: tuple[int, ...]) -> Recipe:
    return tuple(plain.DIFFERENCE.term((), [member]) for member in members)


def plain_bits(sample: Sample, member: int) -> float:
    """Estimate the bits that an element of a member takes without a prediction."""
    return 8 * sample.cost(_difference((member,))) / sample.new[0].size


def written_by(term: Term) -> tuple[int, ...]:
    return term.members[: len(term.members) - predictor_of(term).reads]


def choose(predicted: Sequence[Term], old: Sequence[Words] | None, new: Sequence[Words]) -> Recipe:
    """Choose for each piece between a prediction, a plain difference and storing it whole."""
    if sum(array.nbytes for array in new) <= _TINY_BYTES:
        return RAW
    if old is None:
        return whole(new, range(len(new)))
    sample = Sample.take(old, new, min(max(new[0].size >> 10, 96), 512))
    recipe: Recipe = ()
    left = set(range(len(new)))
    # The weight is member 0, and so is decoded before the terms that read it.
    while left:
        offered = [term for term in predicted if term.members[0] == min(left)]
        members = written_by(offered[0]) if offered else (min(left),)
        rivals = [term for term in offered if written_by(term) == members]
        recipe += _cheapest(sample, members, rivals, new)
        left -= set(members)
    return recipe


def _cheapest(
    sample: Sample, members: tuple[int, ...], predicted: Sequence[Term], new: Sequence[Words]
) -> Recipe:
    costs: dict[Recipe, float] = {(term,): sample.cost((term,)) for term in predicted}
    raw = sum(sample.new[member].nbytes for member in members)
    if min(costs.values(), default=raw) < _GOOD_ENOUGH * raw:
        return min(costs, key=costs.__getitem__)
    costs[_difference(members)] = sample.cost(_difference(members))
    standalone = whole(new, members)
    costs[standalone] = _WORTHWHILE * sample.cost(standalone)
    return min(costs, key=costs.__getitem__)
