"""Some tensors of a run, held in memory and moved from one checkpoint to another."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Span, Workers, batches
from wdcp.errors import WdcpError
from wdcp.format.dtypes import ITEM_BYTES, Words, words_per_element
from wdcp.format.part import Piece, Pieces
from wdcp.reader import casting, decoder
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.reader.decoder import Held
from wdcp.reader.parts import OpenPart, PartReader
from wdcp.reader.read_ahead import Fetch, read_ahead
from wdcp.reader.resharding import Runs, box_of

# Tensors or blocks of them, by the names that they are stored under.
Arrays = Mapping[str, tuple[Piece, Words]]
# Is told how many bytes are about to be held in all, and may raise to refuse them.
Reserve = Callable[[int], None]
# For each bundle to hold, the elements that are needed, which make up whole chunks.
Spans = dict[Pieces, range]

logger = logging.getLogger("wdcp")


class _Bundles:
    """Some bundles of one rank, decoded as of one part."""

    def __init__(self) -> None:
        self.words: dict[Piece, Words] = {}
        # The elements that `words` holds of each piece.
        self.spans: dict[Piece, range] = {}
        self._part: OpenPart | None = None
        # The digest of each chunk, by its bundle and then by its first element.
        self._digests: dict[Pieces, dict[int, bytes]] = {}

    def advance(self, reader: PartReader, part: str, bundles: Spans) -> Iterator[Fetch]:
        """Yield fetches of the chunks that differ in `part`. Decode them all into `words`."""
        spans = {piece: span for pieces, span in bundles.items() for piece in pieces}
        kept = {piece for piece, span in spans.items() if self.spans.get(piece) == span}
        old, self._part, held = self._part, reader.open(part), Held()
        if old and old.index.chunk_elements == self._part.index.chunk_elements:
            reader.reuse(old)
            held = Held(old.summary.name, set(filter(kept.issuperset, self._digests)))
        self._digests = {one: self._digests[one] if one in held.bundles else {} for one in bundles}
        # Free the pieces that are gone before allocating new ones, to keep peak memory low.
        self.words, self.spans = {piece: self.words[piece] for piece in kept}, spans
        self.words |= {p: decoder.allocate(p, len(spans[p])) for p in spans.keys() - kept}
        reader.start_opening_chain(part, after=held.part)
        chains = decoder.chunk_chains(reader, part, bundles, held)
        changed = ([*filter(self._note_change, batch)] for batch in chains)
        return (Fetch(reader, part, batch) for batch in changed if batch)

    def _note_change(self, chain: decoder.ChunkChain) -> bool:
        """Record a chunk's new digest, and return whether it differs.

        A base lists the chunks of frozen weights again, and this spares reading them.
        """
        if chain.start not in self.spans[chain.pieces[0]]:
            return False
        digests = self._digests[chain.pieces]
        if not chain.records or digests.get(chain.start) == chain.records[-1].digest:
            return False
        digests[chain.start] = chain.records[-1].digest
        return True


class Replica:
    """Holds the bundles that some tensors need, and reads only what differs from them.

    A checkpoint that descends from the held one costs the deltas in between. Any other costs its
    base and deltas, except for the chunks that are the same.
    """

    def __init__(self, workers: Workers, reserve: Reserve = lambda _: None) -> None:
        self._workers, self._reserve = workers, reserve
        self._ranks: dict[int, _Bundles] = {}
        # The tensors that are copies, since they are cast or put together from several pieces.
        self._copies: dict[Piece, Words] = {}
        # The stored pieces that the last checkpoint's tensors came from, with their ranks.
        self._rank_of: dict[Piece, int] = {}
        self._overflowed: set[str] = set()

    def advance(self, reader: CheckpointReader, tensors: Collection[Piece]) -> Arrays:
        """Return these tensors of a checkpoint, each with the dtype and any box that it has here.

        The next call overwrites the arrays, and nothing else may. After a failure nothing is held.
        """
        try:
            return self._advance(reader, {tensor.name: tensor for tensor in tensors})
        except BaseException as error:
            self._ranks, self._copies, self._rank_of = {}, {}, {}
            if isinstance(error, MemoryError):
                raise WdcpError(
                    f"The tensors of step {reader.checkpoint.step}, with the optimizer state that "
                    "they are encoded against, do not fit in memory. Select fewer of them."
                ) from None
            raise

    def _advance(self, reader: CheckpointReader, tensors: dict[str, Piece]) -> Arrays:
        planned = reader.plan({name: tensor.box for name, tensor in tensors.items()})
        parts = reader.checkpoint.parts
        ranks = {part: rank for rank, part in enumerate(parts) if part in planned}
        runs = {piece: runs for of_part in planned.values() for piece, runs in of_part.items()}
        rank_of = {piece: ranks[part] for part in planned for piece in planned[part]}
        bundles = {part: _spans(reader.reader.open(part), planned[part]) for part in planned}
        as_stored = {piece.name: piece for piece in runs if _is_same(piece, tensors[piece.name])}
        copied = {tensor for name, tensor in tensors.items() if name not in as_stored}
        held = sum(
            len(span) * ITEM_BYTES[piece.dtype]
            for of_part in bundles.values()
            for pieces, span in of_part.items()
            for piece in pieces
        )
        self._reserve(held + sum(tensor.nbytes for tensor in copied))

        self._ranks = {rank: self._ranks.get(rank) or _Bundles() for rank in ranks.values()}
        changed = self._decode(reader.reader, ranks, bundles)

        kept = self._copies.keys() & copied if rank_of == self._rank_of else set()
        self._copies, self._rank_of = {one: self._copies[one] for one in kept}, rank_of
        self._copies |= {one: decoder.allocate(one, one.elements) for one in copied - kept}
        stale = [
            (piece,)
            for piece in runs
            if piece.name not in as_stored and (piece in changed or tensors[piece.name] not in kept)
        ]
        copy = partial(self._copy, tensors, runs)
        for overflowed in self._workers.map(copy, batches(stale, CHUNK_ELEMENTS)):
            self._warn_of_overflow(overflowed)
        words = {
            name: self._ranks[rank_of[piece]].words[piece] for name, piece in as_stored.items()
        }
        words |= {tensor.name: copy for tensor, copy in self._copies.items()}
        return {name: (tensor, words[name]) for name, tensor in tensors.items()}

    def _decode(
        self, reader: PartReader, ranks: dict[str, int], bundles: dict[str, Spans]
    ) -> set[Piece]:
        """Bring each rank's bundles up to its part. Return the pieces that may have changed."""

        def decode(fetch: Fetch) -> set[Piece]:
            held = self._ranks[ranks[fetch.part]]
            decoded = fetch.decode(held.words, held.spans)
            return {piece for chain, _ in decoded for piece in chain.pieces}

        of_ranks = [self._ranks[ranks[part]].advance(reader, part, bundles[part]) for part in ranks]
        fetches = (fetch for of_rank in of_ranks for fetch in of_rank)
        return set[Piece]().union(*self._workers.map(decode, read_ahead(fetches)))

    def _copy(
        self,
        tensors: dict[str, Piece],
        runs: dict[Piece, Runs],
        batch: list[Span],
    ) -> set[Piece]:
        """Cast chunks of stored pieces into their tensors. Return the tensors that overflowed."""
        overflowed = set()
        for (piece,), numbers in batch:
            tensor, held = tensors[piece.name], self._ranks[self._rank_of[piece]]
            old, new = words_per_element(piece.dtype), words_per_element(tensor.dtype)
            span = held.spans[piece]
            # The chunks are counted from the start of the span.
            for at in (number * CHUNK_ELEMENTS for number in numbers):
                if not (elements := span[at : at + CHUNK_ELEMENTS]):
                    break
                chunk = held.words[piece][at * old : (at + len(elements)) * old]
                if tensor.dtype != piece.dtype:
                    chunk, too_large = casting.cast(chunk, piece.dtype, tensor.dtype)
                    overflowed |= {tensor} if too_large else set()
                target = self._copies[tensor]
                for first, to, count in runs[piece].within(elements.start, elements.stop):
                    target[to * new : (to + count) * new] = chunk[first * new :][: count * new]
        return overflowed

    def _warn_of_overflow(self, tensors: set[Piece]) -> None:
        for tensor in tensors:
            if tensor.name not in self._overflowed:
                self._overflowed.add(tensor.name)
                logger.warning(
                    "Values of %r are too large for %s: now infinite.", tensor.name, tensor.dtype
                )


def _spans(part: OpenPart, wanted: Mapping[Piece, Runs]) -> Spans:
    """Find the chunks of each bundle that hold wanted elements, with any chunks between them."""
    size, spans = part.index.chunk_elements, {}
    for pieces in part.bundles:
        overlaps, elements = [wanted[one] for one in pieces if one in wanted], pieces[0].elements
        if any(runs.elements == elements for runs in overlaps):
            spans[pieces] = range(elements)
        elif overlaps:
            starts = [
                start
                for start in range(0, elements, size)
                if any(any(runs.within(start, start + size)) for runs in overlaps)
            ]
            spans[pieces] = range(starts[0], min(starts[-1] + size, elements))
    return spans


def _is_same(stored: Piece, tensor: Piece) -> bool:
    """Return whether a stored piece has just the wanted elements, in the wanted dtype."""
    return stored.dtype == tensor.dtype and box_of(stored) == box_of(tensor)
