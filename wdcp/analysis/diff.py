"""Comparing two checkpoints, with only a block of the first in memory at a time."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from wdcp.analysis.inventory import Tensor, inventory
from wdcp.analysis.numbers import is_numeric
from wdcp.analysis.tensor_stats import TensorDiffStats, tally
from wdcp.codec.workers import Workers
from wdcp.format.dtypes import ITEM_BYTES, Words, words_per_element
from wdcp.format.part import Box, Shape
from wdcp.reader.checkpoint import CheckpointReader, Progress

BLOCK_BYTES = 128 << 20


@dataclass(eq=False)
class Difference:
    """One name at two steps. `tensor` is the later, unless there is only the earlier."""

    tensor: Tensor
    old: Tensor | None
    new: Tensor | None
    tally: TensorDiffStats = field(default_factory=TensorDiffStats)

    @property
    def comparable(self) -> bool:
        if not (self.old and self.new and self.old.piece.shape == self.new.piece.shape):
            return False
        types = {self.old.piece.dtype, self.new.piece.dtype}
        return len(types) == 1 or all(map(is_numeric, types))

    @property
    def status(self) -> str:
        if not (self.old and self.new):
            return "added" if self.new else "removed"
        if self.old.piece.shape != self.new.piece.shape:
            return "reshaped"
        if self.old.piece.dtype != self.new.piece.dtype:
            return "retyped"
        return "changed" if self.tally.changed else "unchanged"

    @property
    def measured(self) -> bool:
        """Whether any element is a finite number at both steps."""
        unsound = self.tally.nan + self.tally.infinite
        numeric = self.comparable and is_numeric(self.tensor.piece.dtype)
        return numeric and (not unsound or unsound < self.tensor.piece.elements)

    @property
    def relative_change(self) -> float:
        """The norm of the change over that of the old values. Leaving all zeros counts as 1."""
        change, old = self.tally.change_norm, self.tally.old_norm
        if change == math.inf:
            return change
        return change / old if old else float(change > 0)

    def share(self, count: int) -> float:
        return count / max(self.tensor.piece.elements, 1)

    @property
    def severity(self) -> tuple[object, ...]:
        return (
            self.share(self.tally.broken),
            self.status in ("removed", "reshaped", "retyped"),
            self.relative_change,
            self.status == "added",
            self.share(self.tally.changed),
            self.tally.nan,
        )


Block = list[tuple[Difference, Box]]


def differences(
    old: CheckpointReader, new: CheckpointReader, workers: Workers, progress: Progress | None = None
) -> list[Difference]:
    """Every tensor of either checkpoint, worst first. Names that stay tied count once."""
    found = _paired(inventory(old), inventory(new))
    by_rank: dict[CheckpointReader, list[Difference]] = defaultdict(list)
    for one in found:
        if one.new and one.new.piece.elements:
            by_rank[one.new.holder].append(one)
    total = sum(one.tensor.piece.nbytes for some in by_rank.values() for one in some)
    for holder, some in by_rank.items():
        for block in _blocks(some):
            _compare(holder, block, workers)
            if progress:
                progress(_nbytes(block), total)
    return sorted(found, key=lambda one: one.severity, reverse=True)


def _paired(olds: Sequence[Tensor], news: Sequence[Tensor]) -> list[Difference]:
    left = {(one.rank, one.name): one for one in olds}
    found = [Difference(new, left.pop((new.rank, new.name), None), new) for new in news]
    found += [Difference(old, old, None) for old in left.values()]
    return [
        one
        for one in found
        if not (one.old and one.new and one.new.tied_to and one.new.tied_to == one.old.tied_to)
    ]


def _blocks(found: Iterable[Difference]) -> Iterator[Block]:
    """A weight and its moments are decoded together, so they are cut alike and kept together."""
    groups: dict[object, list[Difference]] = defaultdict(list)
    for one in found:
        tensor = one.tensor
        # A block holds a stored tensor once, so a second name for one goes by itself.
        alone = tensor.tied_to or (one.old and one.old.tied_to)
        groups[one if alone else tensor.weight or tensor.piece.name, tensor.piece.shape].append(one)
    block: Block = []
    held, room = set[tuple[int, str]](), BLOCK_BYTES
    for group in groups.values():
        sides = [pair for one in group for pair in enumerate((one.old, one.new))]
        stored = {(at, side.piece.name) for at, side in sides if side}
        width = sum(ITEM_BYTES[(one.old or one.tensor).piece.dtype] for one in group)
        for box in _boxes(group[0].tensor.piece.shape, max(BLOCK_BYTES // width, 1)):
            needed = width * math.prod(box.shape)
            if block and (needed > room or held & stored):
                yield block
                block, held, room = [], set(), BLOCK_BYTES
            block += [(one, box) for one in group]
            held |= stored
            room -= needed
    if block:
        yield block


def _boxes(shape: Shape, most: int) -> Iterator[Box]:
    """Cut a tensor into runs of at most this many elements."""
    if math.prod(shape) <= most:
        yield Box((0,) * len(shape), shape)
        return
    rows = max(most // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for box in _boxes(shape[1:], most):
            yield Box((start, *box.offset), (min(rows, shape[0] - start), *box.shape))


def _nbytes(block: Block) -> int:
    return sum(math.prod(box.shape) * ITEM_BYTES[one.tensor.piece.dtype] for one, box in block)


def _compare(holder: CheckpointReader, block: Block, workers: Workers) -> None:
    olds = [(one.old, box) for one, box in block if one.old and one.comparable]
    wanted = {old.piece.name: box for old, box in olds}
    arrays = olds[0][0].holder.arrays(wanted, workers) if olds else {}
    by_name = {one.tensor.piece.name: one for one, _ in block}
    lock = threading.Lock()

    def measure(name: str, at: int, words: Words) -> None:
        one, before = by_name[name], None
        dtype = one.tensor.piece.dtype
        if one.old and one.comparable:
            piece, old_words = arrays[one.old.piece.name]
            start, stop = (
                edge // words_per_element(dtype) * words_per_element(piece.dtype)
                for edge in (at, at + words.size)
            )
            before = old_words[start:stop], piece.dtype
        counted = tally(before, (words, dtype))
        with lock:
            one.tally += counted

    holder.stream({one.tensor.piece.name: box for one, box in block}, measure, workers)
