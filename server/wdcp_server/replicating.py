"""A stored run with replicas in front: deltas are proven, bases are folded, and the newest step
is served with no replay. A replica is only a cache, so without one all still works."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, DamagedError
from wdcp.format.names import parse_part
from wdcp.history import plan
from wdcp.reader.parts import damage_in
from wdcp.repository.interface import ChunkId, Offer, Range, Receipt
from wdcp.repository.stores.base import Store
from wdcp_server.quota import LimitedRepository
from wdcp_server.replica import MOST_INDEX_MEMORY, Replica, Upload
from wdcp_server.replicas import Replicas, Slot

# What Python spends on keeping a block, however short.
_BLOCK_OVERHEAD = 128

logger = logging.getLogger("wdcp.server")


class ReplicatingRepository(LimitedRepository):
    def __init__(self, store: Store, most_bytes: int, replicas: Replicas, workers: Workers) -> None:
        super().__init__(store, most_bytes)
        self._root, self._replicas, self._workers = store.root, replicas, workers
        self._seen_committed = ("", b"")

    def upload(self, part: str, blocks: Iterable[bytes], offer: Offer | None = None) -> Receipt:
        if not (offer and (parsed := parse_part(part))):
            return super().upload(part, blocks, offer)
        with self._replicas.taking((self._root, parsed[1])) as slot:
            if not slot:
                return super().upload(part, blocks, offer)
            rest, held = iter(blocks), list[bytes]()
            if self._hold(slot, offer, rest, held):
                try:
                    return self._apply_and_store(slot, Upload(part, held), offer)
                except BaseException as error:
                    slot.replica = Replica()
                    if isinstance(error, DamagedError):
                        logger.warning("Refused an upload to %r: %r", self._root, error)
                        raise BaseRequiredError(f"The server cannot decode it: {error}") from error
                    raise
            slot.replica = Replica()
            return super().upload(part, self._let_go(slot, held, rest), offer)

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        parsed = parse_part(part)
        replica = self._replicas.find((self._root, parsed[1])) if parsed else None
        if not replica or (replica.name, replica.digest) != (part, digest):
            return None
        if self._seen_committed != (part, digest):
            entry = self.head().catalog.parts.get(part)
            if not entry or entry.digest != digest:
                return None
            self._seen_committed = part, digest
        try:
            return b"".join([words.data for one in chunks for words in replica.chunk(*one)])
        except LookupError:
            return None

    def _hold(self, slot: Slot, offer: Offer, blocks: Iterator[bytes], held: list[bytes]) -> bool:
        """Take the upload into memory, while it has a replica to go to and there is room."""
        if offer.parent and offer.parent != slot.replica.name:
            return False
        # An offer is only a claim, so it takes no room from others.
        if not self._replicas.could_reserve(offer.state_bytes - slot.replica.state_bytes):
            return False
        for block in blocks:
            held.append(block)
            if not self._replicas.reserve(slot, len(block) + _BLOCK_OVERHEAD):
                return False
        return True

    def _let_go(self, slot: Slot, held: list[bytes], rest: Iterator[bytes]) -> Iterator[bytes]:
        """The rest may be slow to come, and others can use the room meanwhile."""
        yield from held
        held.clear()
        self._replicas.settle(slot)
        yield from rest

    def _apply_and_store(self, slot: Slot, upload: Upload, offer: Offer) -> Receipt:
        parent = upload.summary.parent
        if (
            parent not in (None, slot.replica.name)
            or upload.index_memory > MOST_INDEX_MEMORY
            or not self._replicas.reserve(slot, upload.index_memory)
            or upload.part.index.chunk_elements != CHUNK_ELEMENTS
            or not self._replicas.reserve(
                slot, max(upload.state_bytes - slot.replica.state_bytes, 0)
            )
        ):
            slot.replica = Replica()
            return super().upload(upload.name, upload.blocks, offer)
        slot.replica.apply(upload, self._read_source, self._workers)
        slot.scrubber.note_written(upload.summary.body_size)
        if not (offer.fold and parent):
            super().upload(upload.name, upload.blocks)
            return Receipt(replicated=True)

        catalog = self.head().catalog
        base = slot.replica.as_base(
            plan.needed_sizes(catalog, catalog.timeline[-1:]), self._workers
        )
        super().upload(upload.name, base)
        slot.scrubber.scrub(base, self._read_source, self._workers)
        slot.replica.stored_as(base)
        return Receipt(replicated=True, folded=True)

    def _read_source(self, part: str, ranges: Sequence[Range]) -> bytes:
        with damage_in(part):
            return self.read(part, ranges)
