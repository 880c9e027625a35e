"""Compresses streams of words to bytes and back, using buffers that each thread reuses."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from wdcp.codec import streams
from wdcp.codec.streams import CODES, ESCAPES, FORMS, PADDING, SLOTS
from wdcp.errors import DamagedError
from wdcp.format.records import BytesLike, inflate

MAX_STREAMS = 6
# The most bytes that one escaped word takes: its varint, and a byte for the gap before it.
_MAX_ESCAPE_BYTES = 6
_WORTH_COMPRESSING = 512
_CACHE_LINE = 64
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
        stride = (capacity + PADDING + 127) // 128 * 128 + 64
        self.streams = _aligned((MAX_STREAMS, stride), np.uint32)
        planes = _aligned((MAX_STREAMS, CODES, stride), np.uint8)
        codes = _aligned((MAX_STREAMS, stride // 4), np.uint32)
        escapes = np.zeros((MAX_STREAMS, stride * _MAX_ESCAPE_BYTES), np.uint8)
        self._slots = [
            [array.data.cast("B") for array in (*planes[at], codes[at], escapes[at])]
            for at in range(MAX_STREAMS)
        ]
        self._forms = np.zeros(MAX_STREAMS, np.int64)
        self._sizes = np.zeros((MAX_STREAMS, SLOTS), np.int64)
        self._spare, self._seen = np.zeros(stride, np.uint32), np.zeros(256, np.uint32)
        self._work = (self._forms, self._sizes, planes, codes, escapes, self._spare, self._seen)
        self._codes, self._zeros = codes[0], np.frombuffer(bytes(stride), np.uint8)
        self._compress = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress
        self._decompressor = zstandard.ZstdDecompressor()

    def entropy(self, start: int, stop: int, count: int) -> float:
        """Estimate the bits in the first `count` words of the streams from `start` to `stop`."""
        return streams.entropy(self.streams[start:stop], count, self._seen)

    def pack(self, number: int, count: int) -> bytes:
        """Encode the first `count` words of the first `number` streams."""
        self._sizes.fill(0)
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
                block = self._slots[stream][slot][: abs(size)]
                if size >= _WORTH_COMPRESSING and len(frame := self._compress(block)) < size:
                    blocks += _SIZE.pack(len(frame) << 1 | 1), frame
                else:
                    blocks += _SIZE.pack(len(block) << 1), block
                present |= 1 << slot
        return present, blocks

    def unpack(self, data: memoryview, at: int, number: int, count: int) -> int:
        """Decode `number` streams from position `at`, and return the position after them."""
        # Writable arrays are another type to Numba, which would compile `join` again for them.
        data = data.toreadonly()
        try:
            for stream in range(number):
                form, present = _FORM.unpack_from(data, at)
                at += _FORM.size
                blocks: list[BytesLike] = [b""] * SLOTS
                for slot in range(min(present.bit_length(), SLOTS)):
                    if present >> slot & 1:
                        blocks[slot], at = self._read_block(data, at, slot)
                if not (_fit(blocks, form, count) and self._join(blocks, form, stream, count)):
                    raise DamagedError("a chunk is malformed")
        except struct.error as error:
            raise DamagedError("a chunk is cut short") from error
        return at

    def _read_block(self, data: memoryview, at: int, slot: int) -> tuple[BytesLike, int]:
        size, compressed = divmod(_SIZE.unpack_from(data, at)[0], 2)
        at += _SIZE.size
        limit = len(self._slots[0][slot])
        block: BytesLike = data[at : at + size]
        if compressed:
            block = inflate(block, limit, self._decompressor)
        if len(block) > limit:
            raise DamagedError("a chunk holds an oversized block")
        return block, at + size

    def _join(self, blocks: Sequence[BytesLike], form: int, stream: int, count: int) -> bool:
        planes = [np.frombuffer(one, np.uint8) if one else self._zeros for one in blocks[:CODES]]
        # The codes are read as words, so they are copied to an aligned buffer.
        size = len(blocks[CODES])
        self._slots[0][CODES][:size] = blocks[CODES]
        codes, escapes = self._codes[: size // 4], np.frombuffer(blocks[ESCAPES], np.uint8)
        row = self.streams[stream]
        return streams.join(row, count, form, tuple(planes), codes, escapes, self._spare)


def _fit(blocks: Sequence[BytesLike], form: int, count: int) -> bool:
    """Check the sizes of a stream's planes and codes, because `join` does not check bounds."""
    low, width = divmod(form, 16)
    return (
        form in FORMS
        and all(len(plane) in (0, count) for plane in blocks[:low])
        and not any(blocks[low:CODES])
        and len(blocks[CODES]) in (0, streams.code_bytes(count, width))
    )


def _aligned(shape: tuple[int, ...], dtype: type[np.unsignedinteger]) -> NDArray[Any]:
    """Return zeros that start on a cache line, so that no vector straddles two lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)
