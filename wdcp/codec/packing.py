"""Compresses streams of words to bytes and back, using buffers that each thread reuses."""

import struct
from collections.abc import Sequence

import numpy as np
import zstandard
from numpy.typing import NDArray

from wdcp.codec import streams
from wdcp.codec.streams import ESCAPES, PADDING, SLOTS
from wdcp.errors import DamagedError
from wdcp.format.records import BytesLike, inflate

MAX_STREAMS = 6
# The most bytes that one escaped word takes: its varint, and a byte for the gap before it.
_MAX_ESCAPE_BYTES = 6
_WORTH_COMPRESSING = 512
_FORM = struct.Struct("<BB")
_SIZE = struct.Struct("<I")
# With such a small match table, zstd finds runs and otherwise does mostly Huffman coding.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, target_length=0
)


class Packer:
    """Packs up to `MAX_STREAMS` streams of up to `capacity` words. It is not thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # The odd number of cache lines keeps the rows from competing for the same cache sets.
        self._stride = (capacity + PADDING + 127) // 128 * 128 + 64
        self.streams: NDArray[np.uint32] = np.zeros((MAX_STREAMS, self._stride), np.uint32)
        self._rows = ESCAPES + _MAX_ESCAPE_BYTES
        self._slots = np.zeros((MAX_STREAMS, self._rows, self._stride), np.uint8)
        self._bytes = self._slots.data.cast("B")
        self._sizes = np.zeros((MAX_STREAMS, SLOTS), np.int64)
        self._forms = np.zeros(MAX_STREAMS, np.int64)
        self._work = (self._slots, self._sizes, self._forms, np.zeros(self._stride, np.uint32))
        self._compress = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress
        self._decompressor = zstandard.ZstdDecompressor()

    def pack(self, number: int, count: int) -> bytes:
        """Encode the first `count` words of the first `number` streams."""
        streams.split(self.streams[:number], count, *self._work)
        out: list[BytesLike] = []
        for stream, sizes in enumerate(self._sizes[:number].tolist()):
            present, blocks = self._compress_slots(stream, sizes)
            out.append(_FORM.pack(self._forms[stream], present))
            out += blocks
        return b"".join(out)

    def _compress_slots(self, stream: int, sizes: Sequence[int]) -> tuple[int, list[BytesLike]]:
        present = 0
        blocks: list[BytesLike] = []
        for slot, size in enumerate(sizes):
            if size:
                start = (stream * self._rows + slot) * self._stride
                block: BytesLike = self._bytes[start : start + abs(size)]
                if size >= _WORTH_COMPRESSING and len(frame := self._compress(block)) < size:
                    blocks += _SIZE.pack(len(frame) << 1 | 1), frame
                else:
                    blocks += _SIZE.pack(len(block) << 1), block
                present |= 1 << slot
        return present, blocks

    def unpack(self, data: memoryview, at: int, number: int, count: int) -> int:
        """Decode `number` streams from position `at`, and return the position after them."""
        self._sizes[:] = 0
        try:
            for stream in range(number):
                self._forms[stream], present = _FORM.unpack_from(data, at)
                at += _FORM.size
                for slot in range(min(present.bit_length(), SLOTS)):
                    if present >> slot & 1:
                        at = self._fill_slot(data, at, stream, slot)
        except struct.error as error:
            raise DamagedError("a chunk is cut short") from error
        if not streams.join(self.streams[:number], count, *self._work):
            raise DamagedError("a chunk is malformed")
        return at

    def _fill_slot(self, data: memoryview, at: int, stream: int, slot: int) -> int:
        size, compressed = divmod(_SIZE.unpack_from(data, at)[0], 2)
        at += _SIZE.size
        limit = self._stride * (_MAX_ESCAPE_BYTES if slot == ESCAPES else 1)
        block: BytesLike = data[at : at + size]
        if compressed:
            block = inflate(block, limit, self._decompressor)
        if len(block) > limit:
            raise DamagedError("a chunk holds an oversized block")
        start = (stream * self._rows + slot) * self._stride
        self._bytes[start : start + len(block)] = block
        self._sizes[stream, slot] = len(block)
        return at + int(size)
