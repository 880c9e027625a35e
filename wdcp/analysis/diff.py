"""Compares two checkpoints, one block at a time. The deltas that they share are replayed once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from wdcp.analysis.inventory import Tensor, inventory
from wdcp.analysis.tensor_stats import TensorDiffStats, TypedWords, diff_stats
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Workers
from wdcp.format.dtypes import ITEM_BYTES, words_per_element
from wdcp.format.numbers import is_numeric
from wdcp.format.part import Box, Shape
from wdcp.reader.checkpoint import CheckpointReader, Progress
from wdcp.reader.replica import Arrays, Replica

# Up to three times this is held: the chunks that a block is in, and its values at both steps.
BLOCK_BYTES = 64 << 20


@dataclass(eq=False)
class Difference:
    """How one tensor differs between two steps. `tensor` is `new`, or `old` if it was removed."""

    tensor: Tensor
    old: Tensor | None
    new: Tensor | None
    stats: TensorDiffStats = field(default_factory=TensorDiffStats)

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
        return "changed" if self.stats.changed else "unchanged"

    @property
    def measured(self) -> bool:
        """Whether any element is a finite number at both steps."""
        not_finite = self.stats.nan + self.stats.infinite
        numeric = self.comparable and is_numeric(self.tensor.piece.dtype)
        return numeric and (not not_finite or not_finite < self.tensor.piece.elements)

    @property
    def relative_change(self) -> float:
        """The norm of the change over that of the old values, or 1 if zeros have changed."""
        change, old = self.stats.change_norm, self.stats.old_norm
        if change == math.inf:
            return change
        return change / old if old else float(change > 0)

    def share(self, count: int) -> float:
        return count / max(self.tensor.piece.elements, 1)

    @property
    def severity(self) -> tuple[object, ...]:
        return (
            self.share(self.stats.newly_not_finite),
            self.status in ("removed", "reshaped", "retyped"),
            self.relative_change,
            self.status == "added",
            self.share(self.stats.changed),
            self.stats.nan,
        )


Block = list[tuple[Difference, Box]]
# What a block needs of one checkpoint.
Side = list[tuple[Tensor, Box]]


def differences(
    old: CheckpointReader, new: CheckpointReader, workers: Workers, progress: Progress | None = None
) -> list[Difference]:
    """Compare every tensor of either checkpoint, worst first. Tied tensors are compared once."""
    found = _paired(inventory(old), inventory(new))
    by_rank: dict[CheckpointReader, list[Difference]] = defaultdict(list)
    for diff in found:
        if diff.new and diff.new.piece.elements:
            by_rank[diff.new.reader].append(diff)
    total = sum(diff.tensor.piece.nbytes for diffs in by_rank.values() for diff in diffs)
    for diffs in by_rank.values():
        for block in _blocks(diffs):
            _compare(block, workers)
            if progress:
                progress(_nbytes(block), total)
    return sorted(found, key=lambda diff: diff.severity, reverse=True)


def _paired(olds: Sequence[Tensor], news: Sequence[Tensor]) -> list[Difference]:
    left = {(old.rank, old.name): old for old in olds}
    found = [Difference(new, left.pop((new.rank, new.name), None), new) for new in news]
    found += [Difference(old, old, None) for old in left.values()]
    return [
        diff
        for diff in found
        if not (diff.old and diff.new and diff.new.tied_to and diff.new.tied_to == diff.old.tied_to)
    ]


def _blocks(found: Iterable[Difference]) -> Iterator[Block]:
    """Divide the work into blocks. A weight and its moments decode together, so share a block."""
    groups: dict[object, list[Difference]] = defaultdict(list)
    for diff in found:
        tensor = diff.tensor
        # A block can hold each stored tensor only once, so a tied name gets its own group.
        alone = tensor.tied_to or (diff.old and diff.old.tied_to)
        key = diff if alone else tensor.weight or tensor.piece.name
        groups[key, tensor.piece.shape].append(diff)
    block: Block = []
    held, room = set[tuple[int, str]](), BLOCK_BYTES
    for group in groups.values():
        sides = [pair for diff in group for pair in enumerate((diff.old, diff.new))]
        stored = {(at, side.piece.name) for at, side in sides if side}
        width = sum(ITEM_BYTES[(diff.old or diff.tensor).piece.dtype] for diff in group)
        for box in _boxes(group[0].tensor.piece.shape, max(BLOCK_BYTES // width, 1)):
            needed = width * math.prod(box.shape)
            if block and (needed > room or held & stored):
                yield block
                block, held, room = [], set(), BLOCK_BYTES
            block += [(diff, box) for diff in group]
            held |= stored
            room -= needed
    if block:
        yield block


def _boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Split a tensor into contiguous boxes of at most `limit` elements."""
    if math.prod(shape) <= limit:
        yield Box((0,) * len(shape), shape)
        return
    rows = max(limit // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for box in _boxes(shape[1:], limit):
            yield Box((start, *box.offset), (min(rows, shape[0] - start), *box.shape))


def _nbytes(block: Block) -> int:
    return sum(math.prod(box.shape) * ITEM_BYTES[diff.tensor.piece.dtype] for diff, box in block)


def _compare(block: Block, workers: Workers) -> None:
    olds = [(diff.old, box) for diff, box in block if diff.old and diff.comparable]
    old_arrays, new_arrays = _read_both(olds, [(diff.tensor, box) for diff, box in block], workers)

    def measure(task: tuple[Difference, int]) -> TensorDiffStats:
        diff, start = task
        old = _slice(old_arrays, diff.old, start) if diff.old and diff.comparable else None
        return diff_stats(old, _slice(new_arrays, diff.tensor, start))

    tasks = [
        (diff, start)
        for diff, box in block
        for start in range(0, math.prod(box.shape), CHUNK_ELEMENTS)
    ]
    for (diff, _), stats in zip(tasks, workers.map(measure, tasks), strict=True):
        diff.stats += stats


def _read_both(olds: Side, news: Side, workers: Workers) -> tuple[Arrays, Arrays]:
    """Decode the earlier checkpoint's blocks, and go on from them to the later one's."""
    if olds and olds[0][0].reader.checkpoint.id > news[0][0].reader.checkpoint.id:
        return _read_both(news, olds, workers)[::-1]
    replica = Replica(workers)

    def read(side: Side) -> Arrays:
        blocks = [structs.replace(tensor.piece, box=box) for tensor, box in side]
        return replica.advance(side[0][0].reader, blocks) if side else {}

    copies = {name: (piece, words.copy()) for name, (piece, words) in read(olds).items()}
    return copies, read(news)


def _slice(arrays: Arrays, tensor: Tensor, start: int) -> TypedWords:
    piece, words = arrays[tensor.piece.name]
    width = words_per_element(piece.dtype)
    return words[start * width : (start + CHUNK_ELEMENTS) * width], piece.dtype
