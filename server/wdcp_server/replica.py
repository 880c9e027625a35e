"""One part's state, decoded in memory, and moving it on by one upload."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

from wdcp.codec import chunks
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.errors import DamagedError
from wdcp.format import tree
from wdcp.format.dtypes import Words
from wdcp.format.part import ChunkRef, Pieces, is_self_contained, read_index, read_summary
from wdcp.format.records import Hasher, unsealed_size
from wdcp.reader import decoder
from wdcp.reader.decoder import ChunkChain, Read
from wdcp.reader.parts import OpenPart, damage_in
from wdcp.repository.interface import Range

# At worst, one byte of an index is an empty list in a list.
_INDEX_EXPANSION = 64
# Parsing one stops every other thread. This is enough for some 100,000 tensors.
MOST_INDEX_MEMORY = _INDEX_EXPANSION * (16 << 20)


class Upload:
    """A part that has arrived whole, and is still only in memory."""

    def __init__(self, name: str, blocks: list[bytes]) -> None:
        self.name, self.blocks = name, blocks
        self._part: OpenPart | None = None
        self._starts = [0, *accumulate(map(len, blocks))]
        with damage_in(name):
            self.summary, self.digest = read_summary(name, self._starts[-1], self._range)
            start = self._range(self.summary.body_size, min(self.summary.index_size, 32))
            self.index_memory = _INDEX_EXPANSION * max(unsealed_size(start), 0)

    @property
    def part(self) -> OpenPart:
        """Opened only when it is asked for, since that may take `index_memory`."""
        self._part = self._part or self._open()
        return self._part

    def _open(self) -> OpenPart:
        with damage_in(self.name):
            part = OpenPart(self.summary, read_index(self.summary, self._range))
            tree.check(part.index.tree)
            hasher = Hasher()
            for view in self._views(0, self.summary.body_size):
                hasher.update(view)
            if hasher.digest() != self.summary.body_digest:
                raise DamagedError("its chunks are not the ones that its summary describes")
        return part

    @property
    def state_bytes(self) -> int:
        return sum(piece.nbytes for pieces in self.part.bundles for piece in pieces)

    def read(self, ranges: Sequence[Range]) -> bytes:
        return b"".join([view for where in ranges for view in self._views(*where)])

    def _range(self, offset: int, size: int) -> bytes:
        return self.read([(offset, size)])

    def _views(self, offset: int, size: int) -> Iterator[memoryview]:
        if offset + size > self._starts[-1]:
            raise DamagedError("it is cut short")
        while size:
            at = bisect_right(self._starts, offset) - 1
            view = memoryview(self.blocks[at])[offset - self._starts[at] :][:size]
            offset, size = offset + len(view), size - len(view)
            yield view


class Replica:
    """After a failed `apply` it holds nothing of use."""

    def __init__(self) -> None:
        self.name, self.digest = "", b""
        self.state_bytes = self.index_memory = 0
        self._tree: tree.Node = None
        self._words: dict[Pieces, list[Words]] = {}
        self._order: list[Pieces] = []
        self._records: dict[Pieces, list[ChunkRef]] = {}

    def apply(self, upload: Upload, read_stored: Read, workers: Workers) -> None:
        """Decode every chunk of the upload, and check it against its digest."""
        part = upload.part
        before = self._records if part.summary.parent else {}
        self.name, self.digest = "", b""
        # What is no longer needed goes before anything new is allocated.
        self._words = {pieces: self._words[pieces] for pieces in self._words.keys() & part.bundles}
        self._records = {}
        for pieces, own in part.bundles.items():
            records = part.records(pieces, range(len(own)))
            with damage_in(upload.name):
                if pieces not in before and not all(
                    one and is_self_contained(one.recipe) for one in records
                ):
                    raise DamagedError(f"its parent lacks {pieces[0].name!r}")
            self._records[pieces] = [one or before[pieces][at] for at, one in enumerate(records)]
            if pieces not in self._words:
                self._words[pieces] = ChunkChain(pieces, 0, pieces[0].elements, []).allocate()

        def read(name: str, ranges: Sequence[Range]) -> bytes:
            with damage_in(name):
                return upload.read(ranges) if name == upload.name else read_stored(name, ranges)

        changed = [pieces for pieces, own in part.bundles.items() if any(own)]
        for _ in workers.map(partial(self._decode, part, read), batches(changed, CHUNK_ELEMENTS)):
            pass
        self._tree, self._order = part.index.tree, list(part.bundles)
        self.state_bytes, self.index_memory = upload.state_bytes, upload.index_memory
        self.name, self.digest = upload.name, upload.digest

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
        bundles = {pieces: Arrays(self._words[pieces]) for pieces in self._order}
        past = Parent(self._records, sources)
        return PartEncoder(self.name, Snapshot(self._tree, bundles), past, workers)

    def stored_as(self, base: PartEncoder) -> None:
        self._records, self.digest = base.chunks, base.digest

    def chunk(self, bundle: int, number: int) -> list[Words]:
        """This takes no lock: a reader checks digests, and replays if the next save overtook it."""
        pieces = self._order[bundle]
        start = number * CHUNK_ELEMENTS
        return chunks.cut(pieces, self._words[pieces], start, start + CHUNK_ELEMENTS)
