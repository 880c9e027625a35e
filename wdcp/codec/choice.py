"""Choosing a recipe, by trying the candidates on a sample."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from wdcp.codec.chunks import estimate
from wdcp.codec.predictors import plain
from wdcp.format.dtypes import Words
from wdcp.format.part import RAW, Recipe, Term

# Below this, a stream's fixed costs outweigh anything it could save.
_TINY_BYTES = 128
# A delta that saves under a tenth would only slow the restore.
_WORTHWHILE = 0.9
# No later candidate will beat this share of the raw size by much.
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


def whole(words: Sequence[Words]) -> Recipe:
    return tuple(
        Term(plain.WHOLE.name, (member,), struct.pack("<f", plain.ceiling(array)))
        for member, array in enumerate(words)
    )


@cache
def difference(pieces: int) -> Recipe:
    return tuple(Term(plain.DIFFERENCE.name, (member,)) for member in range(pieces))


def choose(
    predicted: Iterable[Recipe], old: Sequence[Words] | None, new: Sequence[Words]
) -> Recipe:
    """The recipe for these words: a predicted one, a plain difference, or whole."""
    if sum(array.nbytes for array in new) <= _TINY_BYTES:
        return RAW
    if old is None:
        return whole(new)
    sample = Sample.take(old, new, min(max(new[0].size >> 9, 128), 1024))
    good_enough = _GOOD_ENOUGH * sum(array.nbytes for array in sample.new)
    costs: dict[Recipe, float] = {}
    for recipe in (*predicted, difference(len(new))):
        costs[recipe] = sample.cost(recipe)
        if costs[recipe] < good_enough:
            return recipe
    alone = whole(new)
    costs[alone] = _WORTHWHILE * sample.cost(alone)
    return min(costs, key=costs.__getitem__)
