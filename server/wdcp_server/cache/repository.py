"""A repository wrapper that keeps each rank's newest state decoded in memory.

With that state, the server checks each delta by decoding it, compacts deltas into bases, and
serves the newest step without a replay. Saving and loading also work without it.
"""

from collections.abc import Iterable, Iterator, Sequence

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, DamagedError
from wdcp.format import tree
from wdcp.format.names import parse_part
from wdcp.format.part import read_index, read_summary
from wdcp.format.records import Hasher, unsealed_size
from wdcp.history import plan
from wdcp.reader.decoded_state import decoded_size
from wdcp.reader.parts import OpenPart, damage_in
from wdcp.repository import progress
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.interface import ChunkId, Range, Repository, RepositoryWrapper
from wdcp_server.cache.pool import CacheEntry, CachePool
from wdcp_server.logs import logger

# Bytes of memory for each byte of an index. At worst, each byte becomes an empty Python list.
_INDEX_EXPANSION = 64
# Parsing an index blocks every other thread. This limit allows about 100,000 tensors.
_MAX_INDEX_MEMORY = _INDEX_EXPANSION * (16 << 20)


class _BufferedPart:
    """A part that has arrived completely and is not stored yet."""

    def __init__(self, name: str, data: bytearray) -> None:
        self._data = data
        self.summary, self.digest = read_summary(name, len(data), self.read)
        header = self.read(self.summary.body_size, min(self.summary.index_size, 32))
        self.index_memory = _INDEX_EXPANSION * max(unsealed_size(header), 0)

    def open(self) -> OpenPart:
        """Parse and check the index, which can take up to `index_memory` bytes."""
        part = OpenPart(self.summary, read_index(self.summary, self.read))
        tree.check(part.index.tree)
        body = memoryview(self._data)[: self.summary.body_size]
        if Hasher(body).digest() != self.summary.body_digest:
            raise DamagedError("its chunks are not the ones that its summary describes")
        return part

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > len(self._data):
            raise DamagedError("it is cut short")
        return bytes(memoryview(self._data)[offset : offset + size])


class CachedRepository(RepositoryWrapper):
    def __init__(self, inner: Repository, root: str, pool: CachePool, workers: Workers) -> None:
        super().__init__(inner)
        self._root, self._pool, self._workers = root, pool, workers
        self._known_committed = ("", b"")

    def upload_and_cache(
        self, name: str, blocks: Iterable[bytes], offer: pb.Offer
    ) -> pb.UploadReply:
        """Store a part. If its parent is cached and memory allows, decode it first."""
        if not (parsed := parse_part(name)):
            return self._store_only(name, blocks, offer)
        with self._pool.acquire((self._root, parsed[1])) as entry:
            if not entry:
                return self._store_only(name, blocks, offer)
            rest, data = iter(blocks), bytearray()
            if self._buffer(entry, offer, rest, data):
                try:
                    with damage_in(name):
                        if self._decode(entry, name, data):
                            return self._store_cached(entry, data, offer)
                except BaseException as error:
                    entry.clear()
                    if isinstance(error, DamagedError):
                        logger.warning("Refused an upload to %r: %r", self._root, error)
                        raise BaseRequiredError(f"The server cannot decode it: {error}") from error
                    raise
            entry.clear()
            return self._store_only(name, self._drain(entry, data, rest), offer)

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        """Return decoded chunks of a committed part, or None if that part is not cached."""
        parsed = parse_part(part)
        state = self._pool.find((self._root, parsed[1])) if parsed else None
        if not state or (state.name, state.digest) != (part, digest):
            return None
        if self._known_committed != (part, digest):
            committed = self._inner.head().catalog.parts.get(part)
            if not committed or committed.digest != digest:
                return None
            self._known_committed = part, digest
        try:
            return b"".join([words.data for one in chunks for words in state.chunk(*one)])
        except LookupError:
            return None

    def _buffer(
        self, entry: CacheEntry, offer: pb.Offer, blocks: Iterator[bytes], data: bytearray
    ) -> bool:
        """Receive the upload into `data`. Stop and return False if it cannot be cached."""
        if offer.parent and offer.parent != entry.state.name:
            return False
        # The offered size is only the client's claim, so it reserves and evicts nothing.
        if not self._pool.can_reserve(offer.state_bytes - entry.state.state_bytes):
            return False
        for block in blocks:
            data += block
            if not self._pool.reserve(entry, len(block)):
                return False
        return True

    def _drain(self, entry: CacheEntry, data: bytearray, rest: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the whole upload, and free its buffer before waiting for the rest."""
        yield from progress.slices(data)
        data.clear()
        self._pool.shrink(entry)
        yield from rest

    def _decode(self, entry: CacheEntry, name: str, data: bytearray) -> bool:
        """Apply the upload to the cached state. Return False if it does not fit."""
        upload = _BufferedPart(name, data)
        if (
            upload.summary.parent not in (None, entry.state.name)
            or upload.index_memory > _MAX_INDEX_MEMORY
            or not self._pool.reserve(entry, upload.index_memory)
        ):
            return False
        part = upload.open()
        growth = max(decoded_size(part) - entry.state.state_bytes, 0)
        if part.index.chunk_elements != CHUNK_ELEMENTS or not self._pool.reserve(entry, growth):
            return False

        def read(source: str, ranges: Sequence[Range]) -> bytes:
            if source != name:
                return self._read_stored(source, ranges)
            return b"".join([upload.read(*one) for one in ranges])

        entry.state.apply(part, upload.digest, read, self._workers)
        entry.index_memory = upload.index_memory
        entry.scrubber.note_written(upload.summary.body_size)
        return True

    def _store_cached(self, entry: CacheEntry, data: bytearray, offer: pb.Offer) -> pb.UploadReply:
        """Store the decoded upload as it came, or compacted into a base if the client asked."""
        state = entry.state
        if not (offer.fold and state.is_delta):
            self._inner.upload(state.name, progress.slices(data))
            return pb.UploadReply(replicated=True)
        catalog = self._inner.head().catalog
        base = state.as_base(plan.needed_sizes(catalog, catalog.timeline[-1:]), self._workers)
        self._inner.upload(state.name, base)
        entry.scrubber.scrub(base, self._read_stored, self._workers)
        state.stored_as(base)
        return pb.UploadReply(replicated=True, folded=True)

    def _store_only(self, name: str, blocks: Iterable[bytes], offer: pb.Offer) -> pb.UploadReply:
        if offer.fold:
            raise BaseRequiredError("The server has no cached state to make a base from.")
        self._inner.upload(name, blocks)
        return pb.UploadReply()

    def _read_stored(self, part: str, ranges: Sequence[Range]) -> bytes:
        # A worker that waits for the store makes progress only if the store does.
        with damage_in(part), progress.current().working(False):
            return self._inner.read(part, ranges)
