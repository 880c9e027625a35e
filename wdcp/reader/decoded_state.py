"""One rank's state, decoded in memory, which advances by one part at a time."""

from functools import partial

from wdcp.codec import chunks
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.errors import DamagedError
from wdcp.format import tree
from wdcp.format.dtypes import Words
from wdcp.format.part import ChunkRef, Pieces, is_self_contained
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain, Read
from wdcp.reader.parts import OpenPart, damage_in


def decoded_size(part: OpenPart) -> int:
    return sum(piece.nbytes for pieces in part.bundles for piece in pieces)


class DecodedState:
    """The state as of the part `name`. If `apply` fails, the state must be discarded."""

    def __init__(self) -> None:
        self.name, self.digest = "", b""
        self.state_bytes, self.is_delta = 0, False
        self._tree: tree.Node = None
        self._words: dict[Pieces, list[Words]] = {}
        self._order: list[Pieces] = []
        self._records: dict[Pieces, list[ChunkRef]] = {}

    def apply(self, part: OpenPart, digest: bytes, read: Read, workers: Workers) -> None:
        """Decode a base, or a delta against the current part, and check each chunk's digest.

        The part's chunks must have `CHUNK_ELEMENTS` elements.
        """
        before = self._records if part.summary.parent else {}
        self.name, self.digest = "", b""
        # Free the bundles that are gone before allocating new ones, to keep peak memory low.
        self._words = {pieces: self._words[pieces] for pieces in self._words.keys() & part.bundles}
        self._records = {}
        for pieces, own in part.bundles.items():
            records = part.records(pieces, range(len(own)))
            with damage_in(part.summary.name):
                if pieces not in before and not all(
                    one and is_self_contained(one.recipe) for one in records
                ):
                    raise DamagedError(f"its parent lacks {pieces[0].name!r}")
            self._records[pieces] = [one or before[pieces][at] for at, one in enumerate(records)]
            if pieces not in self._words:
                self._words[pieces] = ChunkChain(pieces, 0, pieces[0].elements, []).allocate()

        changed = [pieces for pieces, own in part.bundles.items() if any(own)]
        for _ in workers.map(partial(self._decode, part, read), batches(changed, CHUNK_ELEMENTS)):
            pass
        self._tree, self._order = part.index.tree, list(part.bundles)
        self.state_bytes, self.is_delta = decoded_size(part), bool(part.summary.parent)
        self.name, self.digest = part.summary.name, digest

    def _decode(self, part: OpenPart, read: Read, batch: list[Span]) -> None:
        due = [
            ChunkChain(
                pieces, at * CHUNK_ELEMENTS, (at + 1) * CHUNK_ELEMENTS, [self._records[pieces][at]]
            )
            for pieces, numbers in batch
            for at in numbers
            if part.bundles[pieces][at]
        ]
        payloads = decoder.fetch(read, (one.records[0] for one in due))
        for one in due:
            state = chunks.cut(one.pieces, self._words[one.pieces], one.start, one.stop)
            decoder.apply_checked(one, one.records[0], payloads, state)

    def as_base(self, sources: dict[str, int], workers: Workers) -> PartEncoder:
        """Encode this state as a base, which may reuse stored chunks of the `sources`."""
        bundles = {pieces: Arrays(self._words[pieces]) for pieces in self._order}
        parent = Parent(self._records, sources)
        return PartEncoder(self.name, Snapshot(self._tree, bundles), parent, workers)

    def stored_as(self, base: PartEncoder) -> None:
        """Record that the current part was stored as this base, and not as it was applied."""
        self._records, self.digest = base.chunks, base.digest

    def chunk(self, bundle: int, number: int) -> list[Words]:
        """Return one chunk. A concurrent `apply` may overwrite it, so check its digest."""
        pieces = self._order[bundle]
        start = number * CHUNK_ELEMENTS
        return chunks.cut(pieces, self._words[pieces], start, start + CHUNK_ELEMENTS)
