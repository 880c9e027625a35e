"""Applies a part, just uploaded or already stored, to a cached state within the memory budget."""

from collections.abc import Sequence

from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError
from wdcp.format import tree
from wdcp.format.part import read_index, read_summary
from wdcp.format.records import Hasher, unsealed_size
from wdcp.reader.decoded_state import decoded_size
from wdcp.reader.decoder import Read
from wdcp.reader.parts import OpenPart
from wdcp.repository.interface import Range
from wdcp_server.cache.pool import CacheEntry, CachePool

# Bytes of memory for each byte of an index. At worst, each byte becomes an empty Python list.
_INDEX_EXPANSION = 64
# Parsing an index blocks every other thread. This limit allows about 100,000 tensors.
_MAX_INDEX_MEMORY = _INDEX_EXPANSION * (16 << 20)


class StoredPart:
    """A part whose summary has been read, and whose index has not."""

    def __init__(self, name: str, size: int, read_stored: Read) -> None:
        self._name, self._read_stored = name, read_stored
        self.summary, self.digest = read_summary(name, size, self._read_range)
        header = self._read_range(self.summary.body_size, min(self.summary.index_size, 32))
        self.index_memory = _INDEX_EXPANSION * max(unsealed_size(header), 0)

    def open(self) -> OpenPart:
        """Parse and check the index, which can take up to `index_memory` bytes."""
        part = OpenPart(self.summary, read_index(self.summary, self._read_range))
        tree.check(part.index.tree)
        return part

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        """Read from this part, or from one whose chunks it reuses."""
        return self._read_stored(part, ranges)

    def _read_range(self, offset: int, size: int) -> bytes:
        return self.read(self._name, [(offset, size)])


class BufferedPart(StoredPart):
    """A part that has arrived completely and is not stored yet."""

    def __init__(self, name: str, data: bytearray, read_stored: Read) -> None:
        self._data = data
        super().__init__(name, len(data), read_stored)

    def open(self) -> OpenPart:
        part = super().open()
        body = memoryview(self._data)[: self.summary.body_size]
        if Hasher(body).digest() != self.summary.body_digest:
            raise DamagedError("its chunks are not the ones that its summary describes")
        return part

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        if part != self._name:
            return super().read(part, ranges)
        if any(offset + size > len(self._data) for offset, size in ranges):
            raise DamagedError("it is cut short")
        return b"".join([memoryview(self._data)[at : at + size] for at, size in ranges])


def apply_part(source: StoredPart, entry: CacheEntry, pool: CachePool, workers: Workers) -> bool:
    """Advance the entry's state by a part. Return False if it does not follow, or does not fit."""
    if (
        source.summary.parent not in (None, entry.state.name)
        or source.index_memory > _MAX_INDEX_MEMORY
        or not pool.reserve(entry, source.index_memory)
    ):
        return False
    part = source.open()
    growth = max(decoded_size(part) - entry.state.state_bytes, 0)
    if part.index.chunk_elements != CHUNK_ELEMENTS or not pool.reserve(entry, growth):
        return False
    entry.state.apply(part, source.digest, source.read, workers)
    entry.index_memory = source.index_memory
    entry.scrubber.note_written(source.summary.body_size)
    return True
