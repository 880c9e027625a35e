"""Keeps what a resume decodes of a rank's own part, so that the next save can be a delta."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import Parent
from wdcp.codec.snapshot import Arrays
from wdcp.format.dtypes import Words
from wdcp.format.part import ChunkRef, Piece, Pieces, chunk_count
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain
from wdcp.reader.parts import OpenPart


class ResumedPart:
    """The chunk records and values of a part, as far as they have been decoded.

    The values are a private copy, because the script may change whatever is loaded into it. The
    weights named in `frozen` need none: a save compares only their digests.
    """

    def __init__(self, part: OpenPart, frozen: Collection[str]) -> None:
        self._part, self._frozen = part, frozen
        self.words: dict[Piece, Words] = {}
        self._records: dict[Pieces, dict[int, ChunkRef]] = defaultdict(dict)
        self._replayed: dict[Pieces, set[Piece]] = defaultdict(set)

    def make_room(self, pieces: Iterable[Piece]) -> None:
        """Add arrays to `words` for pieces that are about to be decoded in full."""
        for piece in pieces:
            # A weight with optimizer state may be frozen only by turns, as a GAN's is.
            if piece.name not in self._frozen or len(self._part.bundle_of[piece]) > 1:
                self.words[piece] = decoder.allocate(piece, piece.elements)

    def note_decoded(self, chains: Iterable[ChunkChain]) -> None:
        for chain in chains:
            self._records[chain.pieces][chain.start] = chain.records[-1]
            self._replayed[chain.pieces] |= chain.replayed_pieces

    def as_parent(self, listed: Parent) -> Parent:
        """Add the part's records and values to what the catalog says of it."""
        if self._part.index.chunk_elements != CHUNK_ELEMENTS:
            return listed
        chunks, arrays, replayed = {}, {}, {}
        for pieces, records in self._records.items():
            if len(records) < chunk_count(pieces, CHUNK_ELEMENTS):
                continue
            chunks[pieces] = [records[start] for start in sorted(records)]
            replayed[pieces] = frozenset(self._replayed[pieces])
            # A skipped piece has no value here, since the live one does not follow from it.
            if held := tuple(piece for piece in pieces if piece in self.words):
                arrays[held] = Arrays([self.words[piece] for piece in held])
                replayed[held] = replayed[pieces]
        name = self._part.summary.name
        return replace(listed, part=name, chunks=chunks, arrays=arrays, replayed=replayed)
