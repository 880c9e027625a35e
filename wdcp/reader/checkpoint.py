"""Reads one checkpoint for one rank: its tree, and tensors assembled from their pieces."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from msgspec import structs

from wdcp.codec.workers import Workers
from wdcp.errors import UsageError, WdcpError
from wdcp.format import patterns, tree
from wdcp.format.catalog import Checkpoint
from wdcp.format.dtypes import ITEM_BYTES, Words, words_per_element
from wdcp.format.part import Box, FlatRange, Piece
from wdcp.history.plan import describe_accuracy, describe_divergence
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain
from wdcp.reader.parts import DamagedPartError, PartReader, damage_in, reading
from wdcp.reader.read_ahead import Fetch, read_ahead
from wdcp.reader.resharding import Runs, box_of, piece_for
from wdcp.reader.resumed_part import ResumedPart
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection

# Receives a tensor's name, an offset in words within the wanted block, and the decoded words. It is
# called from several threads at once.
Sink = Callable[[str, int, Words], None]
# Receives the number of bytes just finished, and the total.
Progress = Callable[[int, int], None]
# Maps each tensor to read to the part that is wanted, or to None for the whole tensor.
Wanted = Mapping[str, Box | FlatRange | None]
# For each part to read, its pieces that are needed, and where their elements belong.
Plan = dict[str, dict[Piece, Runs]]

logger = logging.getLogger("wdcp")


class CheckpointReader:
    """Reads a rank's state. It opens other ranks' parts only for data that its own part lacks."""

    def __init__(self, reader: PartReader, checkpoint: Checkpoint, rank: int = 0) -> None:
        if not 0 <= rank < len(checkpoint.parts):
            last = len(checkpoint.parts) - 1
            raise UsageError(f"Step {checkpoint.step} has ranks 0 to {last}, and no rank {rank}.")
        self.reader, self.checkpoint, self.rank = reader, checkpoint, rank
        self._own_part = checkpoint.parts[rank]
        self._unopened = _parts_to_search(reader, checkpoint, rank)
        self._tensors: dict[str, Piece] = {}
        self.resumed: ResumedPart | None = None
        root = reader.open(self._own_part).index.tree
        with damage_in(self._own_part):
            entries = tree.entries(tree.with_spread_entries(root, self._all_trees))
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

    def unpack(self, names: Collection[str], workers: Workers) -> None:
        """Put into `state` the items of each large container that these patterns reach into."""
        self.state = patterns.unpacked(self.state, names, partial(self.arrays, workers=workers))

    def keep_own_part(self, frozen: Collection[str]) -> None:
        """From now on, keep in `resumed` whatever is decoded of this rank's part."""
        self.resumed = ResumedPart(self.reader.open(self._own_part), frozen)

    def arrays(
        self, wanted: Wanted, workers: Workers, progress: Progress | None = None
    ) -> dict[str, tuple[Piece, Words]]:
        """Decode the wanted blocks into new arrays."""
        pieces = [piece_for(self.tensor(name), part) for name, part in wanted.items()]
        planned = self.plan(wanted)
        stored = {piece: runs for of_part in planned.values() for piece, runs in of_part.items()}
        try:
            arrays = {p.name: (p, decoder.allocate(p, p.elements)) for p in pieces}
            if self.resumed:
                own = planned.get(self._own_part, {})
                self.resumed.make_room(p for p in own if own[p].elements == p.elements)
        except MemoryError:
            raise WdcpError(
                f"Step {self.checkpoint.step} needs {sum(p.nbytes for p in pieces):,} bytes, "
                "which do not fit in memory. Load only some entries, or restore to .safetensors."
            ) from None
        # A stored piece that is exactly a wanted block is decoded in place.
        into = {p: arrays[p.name][1] for p in stored if _is_exactly(p, wanted[p.name])}
        into |= self.resumed.words if self.resumed else {}

        def fill(name: str, at: int, words: Words) -> None:
            if words.base is not arrays[name][1]:
                arrays[name][1][at : at + words.size] = words

        self._decode_all(planned, into, fill, workers, progress)
        return arrays

    def stream(
        self, wanted: Wanted, sink: Sink, workers: Workers, progress: Progress | None = None
    ) -> None:
        """Decode the wanted blocks into `sink` in bounded memory, reading only needed chunks."""
        self._decode_all(self.plan(wanted), {}, sink, workers, progress)

    def plan(self, wanted: Wanted) -> Plan:
        """Work out which pieces of which parts make up the wanted blocks."""
        targets = {name: box or box_of(self.tensor(name)) for name, box in wanted.items()}
        counts = {name: piece_for(self.tensor(name), one).elements for name, one in targets.items()}
        missing = {name: count for name, count in counts.items() if count}
        found: Plan = {}
        parts = _parts_to_search(self.reader, self.checkpoint, self.rank)
        while missing and (part := next(parts, None)):
            for piece in self._visible_pieces(part):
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

    def _decode_all(
        self,
        planned: Plan,
        into: Mapping[Piece, Words],
        sink: Sink,
        workers: Workers,
        progress: Progress | None,
    ) -> None:
        total = sum(
            runs.elements * ITEM_BYTES[piece.dtype]
            for of_part in planned.values()
            for piece, runs in of_part.items()
        )
        decode = partial(_decode, planned, into, sink)
        for fetch, done in workers.map(decode, read_ahead(self._fetches(planned))):
            if self.resumed and fetch.part == self._own_part:
                self.resumed.note_decoded(fetch.batch)
            if progress:
                progress(done, total)

    def _fetches(self, planned: Plan) -> Iterator[Fetch]:
        for part in planned:
            self.reader.start_opening_chain(part)
        for part, runs in planned.items():
            bundles = [pieces for pieces in self.reader.open(part).bundles if runs.keys() & pieces]
            for batch in decoder.chunk_chains(self.reader, part, bundles):
                if needed := [chain for chain in batch if _is_wanted(chain, runs)]:
                    yield Fetch(self.reader, part, needed)

    def _all_trees(self) -> list[tree.Node]:
        self.reader.start_opening(self.checkpoint.parts)
        return [self.reader.open(part).index.tree for part in self.checkpoint.parts]

    def _visible_pieces(self, part: str) -> Iterator[Piece]:
        for pieces in self.reader.open(part).bundles:
            yield from (piece for piece in pieces if piece.box or part == self._own_part)

    def _incomplete(self, name: str) -> DamagedPartError:
        return DamagedPartError.of(self._own_part, f"some or all of {name!r} is in no part")


def _parts_to_search(reader: PartReader, checkpoint: Checkpoint, rank: int) -> Iterator[str]:
    """Yield a rank's own part. If that is not enough, open all the others at once."""
    yield checkpoint.parts[rank]
    others = (*checkpoint.parts[:rank], *checkpoint.parts[rank + 1 :])
    reader.start_opening(others)
    yield from others


def _decode(
    planned: Plan, into: Mapping[Piece, Words], sink: Sink, fetch: Fetch
) -> tuple[Fetch, int]:
    """Decode a batch into `sink`. Return it with the number of bytes that were wanted of it."""
    runs, done = planned[fetch.part], 0
    # Another rank's bundle may hold a piece of the same name, which must not land in `into`.
    pieces = (piece for chain in fetch.batch for piece in chain.pieces)
    placed = {piece: into[piece] for piece in pieces if piece in runs and piece in into}
    for chain, state in fetch.decode(placed):
        for piece in chain.pieces:
            words, width = state[piece], words_per_element(piece.dtype)
            overlaps = runs[piece].within(chain.start, chain.stop) if piece in runs else ()
            for first, at, count in overlaps:
                sink(piece.name, at * width, words[first * width : (first + count) * width])
                done += count * width * words.itemsize
    return fetch, done


def _is_exactly(stored: Piece, wanted: Box | FlatRange | None) -> bool:
    if isinstance(wanted, FlatRange):
        return wanted.boxes() == [box_of(stored)]
    return box_of(stored) == (wanted or box_of(piece_for(stored, None)))


def _is_wanted(chain: ChunkChain, runs: dict[Piece, Runs]) -> bool:
    overlaps = (runs[piece] for piece in chain.pieces if piece in runs)
    return any(any(overlap.within(chain.start, chain.stop)) for overlap in overlaps)


@contextmanager
def opened(
    run: Run, wanted: Selection, *, rank: int = 0, optimistic: bool = False
) -> Iterator[CheckpointReader]:
    """Open the selected checkpoint. If it is damaged, this fails and does not try an older one.

    `optimistic` is as for `reading`.
    """
    with reading(run, lambda head: [head.select(wanted)], optimistic=optimistic) as reader:
        checkpoint = reader.checkpoints[0]
        for path in reader.head.damaged:
            logger.warning("%s is damaged. Reading the run as it was before that.", path)
        if checkpoint.abandoned:
            logger.warning("Step %d was abandoned by a rollback.", checkpoint.step)
        if not checkpoint.exact:
            logger.warning("Step %d is %s.", checkpoint.step, describe_accuracy(checkpoint))
        if checkpoint.non_finite:
            logger.warning("%s", describe_divergence(reader.catalog, checkpoint, run.name))
        for part in checkpoint.parts[rank : rank + 1]:
            reader.prepare_restore(part)
        yield CheckpointReader(reader, checkpoint, rank)
