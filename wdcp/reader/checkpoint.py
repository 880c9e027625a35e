"""Reads one checkpoint for one rank: its tree, and tensors assembled from their pieces."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from msgspec import structs

from wdcp.codec.workers import Workers
from wdcp.errors import UsageError, WdcpError
from wdcp.format import tree
from wdcp.format.catalog import Checkpoint
from wdcp.format.dtypes import Words, words_per_element
from wdcp.format.part import Box, ChunkRef, Piece, Pieces, chunk_count
from wdcp.history.plan import describe_accuracy, describe_divergence
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain
from wdcp.reader.parts import DamagedPartError, PartReader, damage_in, reading
from wdcp.reader.resharding import Runs, box_of
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection

# Receives a tensor's name, an offset in words within the wanted block, and the decoded words. It is
# called from several threads at once.
Sink = Callable[[str, int, Words], None]
# Receives the number of bytes just finished, and the total.
Progress = Callable[[int, int], None]
# Maps each tensor to read to the block that is wanted, or to None for the whole tensor.
Wanted = Mapping[str, Box | None]

logger = logging.getLogger("wdcp")


class CheckpointReader:
    """Reads a rank's state. It opens other ranks' parts only for data that its own part lacks."""

    def __init__(self, reader: PartReader, checkpoint: Checkpoint, rank: int = 0) -> None:
        if not 0 <= rank < len(checkpoint.parts):
            last = len(checkpoint.parts) - 1
            raise UsageError(f"Step {checkpoint.step} has ranks 0 to {last}, and no rank {rank}.")
        self.reader, self.checkpoint, self.rank = reader, checkpoint, rank
        self._own_part = checkpoint.parts[rank]
        self._parts = (self._own_part, *checkpoint.parts[:rank], *checkpoint.parts[rank + 1 :])
        self._unopened = iter(self._parts)
        self._tensors: dict[str, Piece] = {}
        self._decoded: dict[Pieces, list[ChunkRef]] = {}
        root = reader.open(self._own_part).index.tree
        with damage_in(self._own_part):
            entries = tree.entries(root)
            self.state = tree.entries(entries.get(tree.STATE))
            self.random = entries.get(tree.RANDOM)
            self.parameters = entries.get(tree.PARAMETERS)
            self.leading = {name for _, name in tree.tensors(entries.get(tree.LEADING))}
            self.settings = tree.entries(entries.get(tree.SETTINGS, ["dict"]))

    def tensor(self, name: str) -> Piece:
        """Return the dtype and shape of a whole tensor."""
        while name not in self._tensors:
            if not (part := next(self._unopened, None)):
                raise self._incomplete(name)
            for piece in self._visible_pieces(part):
                whole = structs.replace(piece, box=None) if piece.box else piece
                self._tensors.setdefault(piece.name, whole)
        return self._tensors[name]

    def check_complete(self) -> None:
        nodes = (*self.state.values(), self.random)
        self.plan(dict.fromkeys(name for node in nodes for _, name in tree.tensors(node)))

    def decoded(self, chunk_elements: int) -> dict[Pieces, list[ChunkRef]]:
        """Return the newest chunk records of this rank's bundles that have been fully decoded."""
        if self.reader.open(self._own_part).index.chunk_elements != chunk_elements:
            return {}
        return {
            pieces: records
            for pieces, records in self._decoded.items()
            if len(records) == chunk_count(pieces, chunk_elements)
        }

    def arrays(
        self, wanted: Wanted, workers: Workers, progress: Progress | None = None
    ) -> dict[str, tuple[Piece, Words]]:
        """Decode the wanted blocks into new arrays."""
        pieces = [structs.replace(self.tensor(name), box=box) for name, box in wanted.items()]
        try:
            arrays = {p.name: (p, decoder.allocate(p, p.elements)) for p in pieces}
        except MemoryError:
            raise WdcpError(
                f"Step {self.checkpoint.step} needs {sum(p.nbytes for p in pieces):,} bytes, "
                "which do not fit in memory. Load only some entries, or restore to .safetensors."
            ) from None

        def fill(name: str, at: int, words: Words) -> None:
            arrays[name][1][at : at + words.size] = words

        self.stream(wanted, fill, workers, progress)
        return arrays

    def stream(
        self, wanted: Wanted, sink: Sink, workers: Workers, progress: Progress | None = None
    ) -> None:
        """Decode the wanted blocks into `sink` in bounded memory, reading only needed chunks."""
        total = sum(structs.replace(self.tensor(n), box=box).nbytes for n, box in wanted.items())
        for part, runs in self.plan(wanted).items():
            bundles = [pieces for pieces in self.reader.open(part).bundles if runs.keys() & pieces]
            planned = (
                [chain for chain in batch if _is_wanted(chain, runs)]
                for batch in decoder.chunk_chains(self.reader, part, bundles)
            )
            decode = partial(self._decode, part, runs, sink)
            for batch, done in workers.map(decode, filter(None, planned)):
                if part == self._own_part:
                    for chain in batch:
                        self._decoded.setdefault(chain.pieces, []).append(chain.records[-1])
                if progress:
                    progress(done, total)

    def plan(self, wanted: Wanted) -> dict[str, dict[Piece, Runs]]:
        """Work out which pieces of which parts make up the wanted blocks."""
        targets = {name: box or box_of(self.tensor(name)) for name, box in wanted.items()}
        missing = {name: count for name, box in targets.items() if (count := math.prod(box.shape))}
        found: dict[str, dict[Piece, Runs]] = {}
        for part in self._parts:
            for piece in self._visible_pieces(part) if missing else ():
                if piece.name not in missing:
                    continue
                whole = self.tensor(piece.name)
                if (piece.dtype, piece.shape) != (whole.dtype, whole.shape):
                    raise DamagedPartError.of(part, f"the ranks disagree on what {piece.name!r} is")
                if (runs := Runs(box_of(piece), targets[piece.name])).elements:
                    found.setdefault(part, {})[piece] = runs
                    missing[piece.name] -= runs.elements
                    if not missing[piece.name]:
                        del missing[piece.name]
        if missing:
            raise self._incomplete(min(missing))
        return found

    def _decode(
        self, part: str, runs: dict[Piece, Runs], sink: Sink, batch: list[ChunkChain]
    ) -> tuple[list[ChunkChain], int]:
        cached = decoder.from_cache(self.reader, part, batch)
        states, done = cached or decoder.replayed(self.reader.read, batch), 0
        for chain, state in zip(batch, states, strict=True):
            for piece, words in zip(chain.pieces, state, strict=True):
                if piece in runs:
                    width = words_per_element(piece.dtype)
                    for first, at, count in runs[piece].within(chain.start, chain.stop):
                        sink(piece.name, at * width, words[first * width : (first + count) * width])
                        done += count * width * words.itemsize
        return batch, done

    def _visible_pieces(self, part: str) -> Iterator[Piece]:
        for pieces in self.reader.open(part).bundles:
            yield from (piece for piece in pieces if piece.box or part == self._own_part)

    def _incomplete(self, name: str) -> DamagedPartError:
        return DamagedPartError.of(self._own_part, f"some or all of {name!r} is in no part")


def _is_wanted(chain: ChunkChain, runs: dict[Piece, Runs]) -> bool:
    overlaps = (runs[piece] for piece in chain.pieces if piece in runs)
    return any(any(overlap.within(chain.start, chain.stop)) for overlap in overlaps)


@contextmanager
def opened(run: Run, wanted: Selection, *, rank: int = 0) -> Iterator[CheckpointReader]:
    """Open the selected checkpoint. If it is damaged, this fails and does not try an older one."""
    with reading(run, lambda head: [head.select(wanted)]) as reader:
        checkpoint = reader.checkpoints[0]
        for path in reader.head.damaged:
            logger.warning("%s is damaged. Reading the run as it was before that.", path)
        if checkpoint.abandoned:
            logger.warning("Step %d was abandoned by a rollback.", checkpoint.step)
        if not checkpoint.exact:
            logger.warning("Step %d is %s.", checkpoint.step, describe_accuracy(checkpoint))
        if checkpoint.non_finite:
            logger.warning("%s", describe_divergence(reader.catalog, checkpoint, run.name))
        yield CheckpointReader(reader, checkpoint, rank)
