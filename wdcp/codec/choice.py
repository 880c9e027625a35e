"""Choosing a recipe, by trying the candidates on a sample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from wdcp.codec.chunks import estimate
from wdcp.codec.predictors import PREDICTORS, plain
from wdcp.format.dtypes import Words
from wdcp.format.part import RAW, Recipe, Term

# Below this, a stream's fixed costs outweigh anything it could save.
_TINY_BYTES = 128
# A delta that saves under a tenth would only slow the restore.
_WORTHWHILE = 0.9
# A prediction that leaves no more than this share of the raw size will not be beaten.
_GOOD_ENOUGH = 1 / 3


@dataclass(frozen=True)
class Sample:
    old: list[Words]
    new: list[Words]

    @classmethod
    def take(cls, old: Sequence[Words], new: Sequence[Words], size: int) -> Self:
        # An odd stride does not keep landing in one column of a matrix.
        stride = min(array.size for array in new) // size | 1
        return cls(*([array[::stride].copy() for array in side] for side in (old, new)))

    @classmethod
    def pool(cls, samples: Sequence[Self]) -> Self:
        sides = ([one.old for one in samples], [one.new for one in samples])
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


def written_by(term: Term) -> tuple[int, ...]:
    return term.members[: len(term.members) - PREDICTORS[term.predictor].reads]


def choose(predicted: Sequence[Term], old: Sequence[Words] | None, new: Sequence[Words]) -> Recipe:
    """The recipe for these words. Each piece is predicted, a plain difference, or whole."""
    if sum(array.nbytes for array in new) <= _TINY_BYTES:
        return RAW
    if old is None:
        return whole(new, range(len(new)))
    sample = Sample.take(old, new, min(max(new[0].size >> 10, 96), 512))
    recipe: Recipe = ()
    first = 0
    while first < len(new):
        candidates = [term for term in predicted if term.members[0] == first]
        members = written_by(candidates[0]) if candidates else (first,)
        recipe += _cheapest(sample, members, candidates, new)
        first += len(members)
    return recipe


def _cheapest(
    sample: Sample, members: tuple[int, ...], predicted: Sequence[Term], new: Sequence[Words]
) -> Recipe:
    costs: dict[Recipe, float] = {(term,): sample.cost((term,)) for term in predicted}
    raw = sum(sample.new[member].nbytes for member in members)
    if min(costs.values(), default=raw) < _GOOD_ENOUGH * raw:
        return min(costs, key=costs.__getitem__)
    costs[_difference(members)] = sample.cost(_difference(members))
    alone = whole(new, members)
    costs[alone] = _WORTHWHILE * sample.cost(alone)
    return min(costs, key=costs.__getitem__)
