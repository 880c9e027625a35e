"""Maps the elements of a stored shard to their positions in the block that is being read."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from wdcp.format.part import Box, FlatRange, Piece


def box_of(piece: Piece) -> Box:
    return piece.box or Box((0,) * len(piece.shape), piece.shape)


def piece_for(whole: Piece, part: Box | FlatRange | None) -> Piece:
    """Describe the array that a wanted part of a tensor is read into."""
    if isinstance(part, FlatRange):
        shape = (math.prod(whole.shape),)
        return Piece(whole.name, whole.dtype, shape, Box(part.offset, (part.stop - part.start,)))
    return Piece(whole.name, whole.dtype, whole.shape, part)


def overlap(first: Box, second: Box) -> Box:
    starts = tuple(map(max, first.offset, second.offset))
    ends = (map(sum, zip(box.offset, box.shape, strict=True)) for box in (first, second))
    sides = (max(end - start, 0) for start, end in zip(starts, map(min, *ends), strict=True))
    return Box(starts, tuple(sides))


class Runs:
    """The elements of a stored box that are wanted, as runs that are consecutive on both sides."""

    def __init__(self, source: Box, target: Box | FlatRange) -> None:
        self._overlaps: list[tuple[_Overlap, int]] = []
        start = 0
        for box in target.boxes() if isinstance(target, FlatRange) else [target]:
            self._overlaps.append((_Overlap(source, box), start))
            start += math.prod(box.shape)
        self.elements = sum(one.elements for one, _ in self._overlaps)

    def within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield (offset from `start`, target offset, count) for each run from `start` to `stop`."""
        for one, shift in self._overlaps:
            yield from ((first, at + shift, count) for first, at, count in one.within(start, stop))


class _Overlap:
    """The runs that two boxes have in common."""

    def __init__(self, source: Box, target: Box) -> None:
        common = source if source == target else overlap(source, target)
        self.elements = math.prod(common.shape)
        sides = zip(common.shape, source.shape, target.shape, strict=True)
        cut = max((axis for axis, same in enumerate(sides) if len(set(same)) > 1), default=0)
        self._length = math.prod(common.shape[cut:])
        self._source, self._target, self._common, self._cut = source, target, common, cut

    @cached_property
    def _offsets(self) -> list[np.ndarray]:
        """Where each run starts in either box. A plan needs none, and a shape may be false."""
        if self._source == self._target or not self.elements:
            return [np.zeros(min(self.elements, 1), np.int64)] * 2
        return [_starts(self._common, box, self._cut) for box in (self._source, self._target)]

    def within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        sources, targets = self._offsets
        first, last = sources.searchsorted([start - self._length + 1, stop])
        for source, target in zip(
            sources[first:last].tolist(), targets[first:last].tolist(), strict=True
        ):
            begin, end = max(source, start), min(source + self._length, stop)
            yield begin - start, target + begin - source, end - begin


def _starts(common: Box, box: Box, cut: int) -> np.ndarray:
    """Return the flat position in `box` at which each run of `common` starts."""
    starts = np.zeros((), np.int64)
    for axis, side in enumerate(box.shape):
        steps = np.arange(common.shape[axis] if axis < cut else 1)
        starts = np.add.outer(starts * side, steps + common.offset[axis] - box.offset[axis])
    return starts.ravel()
