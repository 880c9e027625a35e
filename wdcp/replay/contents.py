"""One checkpoint as one rank sees it: a tree, and whole tensors made from their pieces."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from wdcp.codec.workers import Workers
from wdcp.errors import WdcpError
from wdcp.format import tree
from wdcp.format.catalog import Checkpoint
from wdcp.format.dtypes import Words, words_per_element
from wdcp.format.part import Piece, Pieces, Stored
from wdcp.replay import decoder
from wdcp.replay.decoder import History
from wdcp.replay.reader import DamagedPartError, Reader, blaming, reading
from wdcp.repository.run import Run

# Given a tensor's name, a position in it in words, and the words there. Called from many threads.
Sink = Callable[[str, int, Words], None]
# Given the bytes that have just been done, and the total.
Progress = Callable[[int, int], None]

logger = logging.getLogger("wdcp")


class Contents:
    def __init__(self, reader: Reader, checkpoint: Checkpoint, rank: int = 0) -> None:
        self.reader, self.checkpoint = reader, checkpoint
        self._own = checkpoint.parts[rank]
        # The newest record of each chunk of this rank's that has been decoded.
        self.decoded: dict[Pieces, list[Stored]] = {}
        root = reader.open(self._own).index.tree
        with blaming(self._own):
            halves = tree.entries(root)
            self.state = tree.entries(halves.get(tree.STATE))
            self.random = halves.get(tree.RANDOM)
        self.tensors = self._whole_tensors()
        for _, name in tree.tensors(root):
            if name not in self.tensors:
                raise DamagedPartError(self._own, f"some or all of {name!r} is in no part")

    def arrays(
        self, nodes: Iterable[tree.Node], workers: Workers, progress: Progress | None = None
    ) -> dict[str, Words]:
        """Decode the tensors under these nodes into memory."""
        wanted = [self.tensors[name] for name in {n for one in nodes for _, n in tree.tensors(one)}]
        try:
            arrays = {one.name: decoder.allocate(one, one.elements) for one in wanted}
        except MemoryError:
            raise WdcpError(
                f"Step {self.checkpoint.step} needs {sum(one.nbytes for one in wanted):,} bytes, "
                "which do not fit in memory. Load only some entries, or restore to .safetensors."
            ) from None

        def fill(name: str, at: int, words: Words) -> None:
            arrays[name][at : at + words.size] = words

        self.stream(arrays, fill, workers, progress)
        return arrays

    def stream(
        self, names: Collection[str], sink: Sink, workers: Workers, progress: Progress | None = None
    ) -> None:
        """Decode these tensors in bounded memory, reading only what they need."""
        total = sum(self.tensors[name].nbytes for name in names)
        for part in self.checkpoint.parts:
            pieces = {piece for piece in self._visible_pieces(part) if piece.name in names}
            bundles = [one for one in self.reader.open(part).bundles if not pieces.isdisjoint(one)]
            decode = partial(self._decode, part, pieces, sink)
            for batch, done in workers.map(decode, decoder.histories(self.reader, part, bundles)):
                if part == self._own:
                    for history in batch:
                        self.decoded.setdefault(history.pieces, []).append(history.records[-1])
                if progress:
                    progress(done, total)

    def _decode(
        self, part: str, wanted: set[Piece], sink: Sink, batch: list[History]
    ) -> tuple[list[History], int]:
        states = decoder.from_replica(self.reader, part, batch) or decoder.replayed(
            self.reader.read, batch
        )
        done = 0
        for history, state in zip(batch, states, strict=True):
            for piece, words in zip(history.pieces, state, strict=True):
                if piece in wanted:
                    width = words_per_element(piece.dtype)
                    for at, first, count in _runs(piece, history.start, history.stop):
                        sink(piece.name, at * width, words[first * width : (first + count) * width])
                    done += words.nbytes
        return batch, done

    def _visible_pieces(self, part: str) -> Iterator[Piece]:
        for pieces in self.reader.open(part).bundles:
            yield from (piece for piece in pieces if piece.box or part == self._own)

    def _whole_tensors(self) -> dict[str, Piece]:
        covered: Counter[Piece] = Counter()
        for part in self.checkpoint.parts:
            for piece in self._visible_pieces(part):
                whole = Piece(piece.name, piece.dtype, piece.shape) if piece.box else piece
                covered[whole] += piece.elements
        tensors = {whole.name: whole for whole in covered if covered[whole] == whole.elements}
        if len({whole.name for whole in covered}) != len(covered):
            raise DamagedPartError(self._own, "the ranks disagree on a tensor's type or shape")
        return tensors


def _runs(piece: Piece, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Place a piece's elements in the whole tensor, as (position, distance from start, count)."""
    if not piece.box or piece.box.shape == piece.shape:
        yield start, 0, stop - start
        return
    box = piece.box
    last_cut = max(axis for axis, side in enumerate(box.shape) if side != piece.shape[axis])
    row, at = math.prod(box.shape[last_cut:]), start
    while at < stop:
        where = np.add(np.unravel_index(at, box.shape), box.offset)
        count = min(row - at % row, stop - at)
        yield int(np.ravel_multi_index(tuple(where), piece.shape)), at - start, count
        at += count


@contextmanager
def opened(
    run: Run, step: int | None = None, *, checkpoint_id: int | None = None
) -> Iterator[Contents]:
    """Open exactly the checkpoint asked for, or the newest. This never falls back."""
    with reading(run, lambda head: [head.select(step, checkpoint_id)]) as reader:
        checkpoint = reader.checkpoints[0]
        for path in reader.head.damaged:
            logger.warning("%s is damaged. Reading the run as it was before that.", path)
        if checkpoint.abandoned:
            logger.warning("Step %d was abandoned by a rollback.", checkpoint.step)
        yield Contents(reader, checkpoint)
