"""One rank's state, decoded in memory, which advances by one part at a time."""

from functools import partial

from wdcp.codec import chunks
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.format import tree
from wdcp.format.dtypes import Words
from wdcp.format.part import ChunkRef, Piece, Pieces
from wdcp.reader import decoder
from wdcp.reader.decoder import Read
from wdcp.reader.parts import OpenPart


def decoded_size(part: OpenPart) -> int:
    return sum(piece.nbytes for pieces in part.bundles for piece in pieces)


class DecodedState:
    """The state as of the part `name`. If `apply` fails, the state must be discarded."""

    def __init__(self) -> None:
        self.name, self.digest = "", b""
        self.state_bytes, self.is_delta = 0, False
        self._tree: tree.Node = None
        self._words: dict[Piece, Words] = {}
        self._order: list[Pieces] = []
        self._records: dict[Pieces, list[ChunkRef]] = {}

    def apply(self, part: OpenPart, digest: bytes, read: Read, workers: Workers) -> None:
        """Decode a base, or a delta against the current part, and check each chunk's digest.

        The part's chunks must have `CHUNK_ELEMENTS` elements.
        """
        self.name, self.digest = "", b""
        self._records = {pieces: self._newest_records(part, pieces) for pieces in part.bundles}
        # Free the pieces that are gone before allocating new ones, to keep peak memory low.
        self._words = {piece: self._words[piece] for piece in self._words.keys() & part.bundle_of}
        for piece in part.bundle_of.keys() - self._words.keys():
            self._words[piece] = decoder.allocate(piece, piece.elements)

        changed = [pieces for pieces, own in part.bundles.items() if any(own)]
        for _ in workers.map(partial(self._decode, part, read), batches(changed, CHUNK_ELEMENTS)):
            pass
        self._tree, self._order = part.index.tree, list(part.bundles)
        self.state_bytes, self.is_delta = decoded_size(part), bool(part.summary.parent)
        self.name, self.digest = part.summary.name, digest

    def _newest_records(self, part: OpenPart, pieces: Pieces) -> list[ChunkRef]:
        """Return a bundle's records as of `part`, and check that the old values are here."""
        records = part.records(pieces, range(len(part.bundles[pieces])))
        if part.summary.parent and pieces in self._records:
            return [new or old for new, old in zip(records, self._records[pieces], strict=True)]
        if None in records:
            raise part.parent_lacks(pieces[0])
        written = list(filter(None, records))
        for piece in {piece for record in written for piece in record.old_pieces}:
            if not (part.summary.parent and piece in self._words):
                raise part.parent_lacks(piece)
        return written

    def _decode(self, part: OpenPart, read: Read, batch: list[Span]) -> None:
        due = [
            (self._records[pieces][number], number)
            for pieces, numbers in batch
            for number in numbers
            if part.bundles[pieces][number]
        ]
        payloads = decoder.fetch(read, (record for record, _ in due))
        for record, number in due:
            state = dict(zip(record.pieces, self._cut(record.pieces, number), strict=True))
            decoder.apply_checked(record, payloads, state)

    def as_base(self, sources: dict[str, int], workers: Workers) -> PartEncoder:
        """Encode this state as a base, which may reuse stored chunks of the `sources`."""
        bundles = {pieces: Arrays([self._words[p] for p in pieces]) for pieces in self._order}
        parent = Parent(self._records, sources)
        return PartEncoder(self.name, Snapshot(self._tree, bundles), parent, workers)

    def stored_as(self, base: PartEncoder) -> None:
        """Record that the current part was stored as this base, and not as it was applied."""
        self._records, self.digest = base.chunks, base.digest

    def chunk(self, bundle: int, number: int) -> list[Words]:
        """Return one chunk. A concurrent `apply` may overwrite it, so check its digest."""
        return self._cut(self._order[bundle], number)

    def _cut(self, pieces: Pieces, number: int) -> list[Words]:
        words, start = [self._words[piece] for piece in pieces], number * CHUNK_ELEMENTS
        return chunks.cut(pieces, words, start, start + CHUNK_ELEMENTS)
