"""A repository wrapper that keeps each rank's newest state decoded in memory.

With that state, the server checks each delta by decoding it, compacts deltas into bases, and
serves the newest step without a replay. Saving and loading also work without it.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from wdcp.codec.workers import Workers
from wdcp.errors import BaseRequiredError, DamagedError, WdcpError
from wdcp.format.catalog import Catalog
from wdcp.format.names import parse_part
from wdcp.history import plan
from wdcp.history.changes import Change
from wdcp.reader.parts import damage_in
from wdcp.repository import progress
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.interface import ChunkId, Head, Range, Repository, RepositoryWrapper
from wdcp_server.cache.decoding import BufferedPart, StoredPart, apply_part
from wdcp_server.cache.pool import CacheEntry, CachePool
from wdcp_server.cache.rebuilds import Rebuilds
from wdcp_server.logs import logger

# Each pass of a rebuild replays the saves that came during the one before. A rebuild that is still
# behind after this many is too slow for its trainer, and leaves the cache to the next base.
_REBUILD_PASSES = 8


class CachedRepository(RepositoryWrapper):
    def __init__(
        self,
        inner: Repository,
        root: str,
        pool: CachePool,
        workers: Workers,
        rebuilds: Rebuilds,
        is_remote: Callable[[str], bool] = lambda _: False,
    ) -> None:
        super().__init__(inner)
        self._is_remote = is_remote
        self._root, self._pool, self._workers, self._rebuilds = root, pool, workers, rebuilds
        # The catalog of the last head or commit that passed through, and when it did.
        self._catalog, self._catalog_time = Catalog(), -math.inf
        # The parent of the last upload. A catalog that lacks it is out of date.
        self._last_parent = ""

    def head(self, *, check_all: bool = False) -> Head:
        started, head = time.monotonic(), self._inner.head(check_all=check_all)
        # A commit that ended during this read may be newer than what was read.
        if self._catalog_time < started:
            self._catalog, self._catalog_time = head.catalog, time.monotonic()
        return head

    def commit(self, change: Change) -> Catalog:
        catalog = self._inner.commit(change)
        self._catalog, self._catalog_time = catalog, time.monotonic()
        return catalog

    def catalog_with(self, parts: Iterable[str], *, max_age: float = math.inf) -> Catalog:
        """Return the last catalog if it lists these parts, and otherwise read the head.

        The last one can be out of date, because other servers and clients may commit too.
        """
        catalog, age = self._catalog, time.monotonic() - self._catalog_time
        if age < max_age and all(part in catalog.parts for part in parts):
            return catalog
        return self.head().catalog

    def upload_and_cache(
        self, name: str, blocks: Iterable[bytes], offer: pb.Offer
    ) -> pb.UploadReply:
        """Store a part. If its parent is cached, decode it first, and if not, start a rebuild."""
        if not (parsed := parse_part(name)):
            return self._store_only(name, blocks, offer)
        key, self._last_parent = (self._root, parsed[1]), offer.parent or self._last_parent
        with self._pool.acquire(key) as entry:
            if entry and (not offer.parent or self._catch_up(entry, offer.parent)):
                return self._decode_and_store(entry, name, blocks, offer)
        # A refused compaction needs no rebuild, because the client sends a base next.
        if entry and not offer.fold and self._pool.can_reserve(offer.state_bytes):
            self._rebuilds.request(key, partial(self._rebuild, parsed[1]))
        return self._store_only(name, blocks, offer)

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        """Return decoded chunks of a committed part, or None if that part is not cached."""
        parsed = parse_part(part)
        state = self._pool.find((self._root, parsed[1])) if parsed else None
        if not state or (state.name, state.digest) != (part, digest):
            return None
        committed = self.catalog_with([part]).parts.get(part)
        if not committed or committed.digest != digest:
            return None
        try:
            return b"".join([words.data for one in chunks for words in state.chunk(*one)])
        except LookupError:
            return None

    def _decode_and_store(
        self, entry: CacheEntry, name: str, blocks: Iterable[bytes], offer: pb.Offer
    ) -> pb.UploadReply:
        """Store a part that follows the entry's state. If memory allows, decode it first."""
        rest, data = iter(blocks), bytearray()
        if self._buffer(entry, offer, rest, data):
            try:
                with damage_in(name):
                    upload = BufferedPart(name, data, self._read_stored)
                    if apply_part(upload, entry, self._pool, self._workers):
                        return self._store_cached(entry, data, offer)
            except BaseException as error:
                entry.clear()
                if isinstance(error, DamagedError):
                    logger.warning("Refused an upload to %r: %r", self._root, error)
                    raise BaseRequiredError(f"The server cannot decode it: {error}") from error
                raise
        entry.clear()
        return self._store_only(name, self._drain(entry, data, rest), offer)

    def _rebuild(self, rank: int, workers: Workers) -> None:
        """Replay a rank's newest checkpoint from the store. Uploads meanwhile are only stored."""
        with self._pool.acquire((self._root, rank)) as entry:
            # A base may have arrived while this rebuild was queued.
            if not entry or entry.state.name:
                return
            for _ in range(_REBUILD_PASSES):
                catalog = self.catalog_with([self._last_parent])
                if not (missing := _parts_to_replay(catalog, rank, entry.state.name)):
                    return
                for part in missing:
                    if not self._apply_stored(entry, catalog, part, workers):
                        return

    def _catch_up(self, entry: CacheEntry, parent: str) -> bool:
        """Return whether the entry holds `parent`, after applying it if nothing else is missing.

        A rebuild cannot apply the save that is in flight when it ends, so the next upload does.
        An entry that is further behind is emptied.
        """
        if entry.state.name not in ("", parent):
            try:
                catalog = self.catalog_with([parent])
                if parent in catalog.parts and catalog.parts[parent].parent == entry.state.name:
                    self._apply_stored(entry, catalog, parent, self._workers)
            except WdcpError as error:
                logger.warning("Could not update the cache of %r: %r", self._root, error)
        if entry.state.name != parent:
            entry.clear()
        return entry.state.name == parent

    def _apply_stored(
        self, entry: CacheEntry, catalog: Catalog, part: str, workers: Workers
    ) -> bool:
        """Apply a committed part. If that fails, or it does not fit, empty the entry."""
        applied = False
        try:
            with damage_in(part):
                stored = StoredPart(part, catalog.parts[part].size, self._read_stored)
                if stored.digest != catalog.parts[part].digest:
                    raise DamagedError("it is not the file that was committed")
                applied = apply_part(stored, entry, self._pool, workers)
        finally:
            if not applied:
                entry.clear()
            self._pool.shrink(entry)
        return applied

    def _buffer(
        self, entry: CacheEntry, offer: pb.Offer, blocks: Iterator[bytes], data: bytearray
    ) -> bool:
        """Receive the upload into `data`. Stop and return False if it cannot be cached."""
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

    def _store_cached(self, entry: CacheEntry, data: bytearray, offer: pb.Offer) -> pb.UploadReply:
        """Store the decoded upload as it came, or compacted into a base if the client asked."""
        state = entry.state
        if not (offer.fold and state.is_delta):
            self._inner.upload(state.name, progress.slices(data))
            return pb.UploadReply(replicated=True)
        catalog = self.catalog_with([offer.parent])
        base = state.as_base(plan.needed_sizes(catalog, catalog.timeline[-1:]), self._workers)
        self._inner.upload(state.name, base)
        entry.scrubber.scrub(base, self._read_stored, self._workers, self._is_remote)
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


def _parts_to_replay(catalog: Catalog, rank: int, cached: str) -> list[str]:
    """List the parts that take a rank's state from the part `cached` to the newest checkpoint."""
    newest = catalog.timeline[-1].parts if catalog.timeline else ()
    chain = plan.chain(catalog, newest[rank]) if rank < len(newest) else []
    return chain[chain.index(cached) + 1 :] if cached in chain else chain
