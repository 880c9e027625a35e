"""Kernels that split a stream of 32-bit words into byte strings for zstd, and join them again.

Each of a word's `low` lowest bytes goes to its own plane. The rest of the word, its head, is
usually tiny, so heads are packed as codes of `width` bits. A head that is too large for a code
escapes to a list of varints. If nearly all words are zero there are no codes, and that list gives
the positions of the others. The aim is to give zstd few bytes, since its cost is per byte.
"""

import numpy as np

from wdcp.codec.jit import Array, Word, kernel, scalar, trailing_zeros, u32, u64

CODES, ESCAPES = 4, 5
SLOTS = 6
# Codes are scanned eight bytes at a time, so rows are padded by up to this many words.
PADDING = 64
_SAMPLE = 512
_BLOCK = 16
_LOG2 = np.log2(np.arange(4096).clip(1))


@kernel
def _code_bytes(count: int, width: int) -> int:
    return (count * width + 63) // 64 * 8


@kernel
def _choose_form(sample: Array) -> tuple[int, int]:
    """Choose the fewest planes, and then the narrowest codes, with which few words escape."""
    nonzero = 0
    for i in range(sample.size):
        nonzero += sample[i] != 0
    if nonzero * 64 <= sample.size:
        return 0, 0
    for low in range(4):
        for width in (1, 2, 4):
            smallest_escape = u32(((1 << width) - 1) << (8 * low))
            escapes = 0
            for i in range(sample.size):
                escapes += sample[i] >= smallest_escape
            if escapes * 12 <= sample.size:
                return low, width
    return 4, 0


@kernel
def _looks_like_noise(sample: Array, shift: int) -> bool:
    """Whether equal bytes are so rare in this plane that zstd would save almost nothing."""
    seen = np.zeros(256, np.int32)
    pairs = 0
    for i in range(sample.size):
        byte = (sample[i] >> shift) & 255
        pairs += seen[byte]
        seen[byte] += 1
    return bool(pairs * 200 <= sample.size * sample.size)


@kernel
def _used_bits(words: Array) -> int:
    used = u32(0)
    for i in range(words.size):
        used = u32(used | words[i])
    return int(used)


@kernel
def _take_plane(words: Array, shift: int, plane: Array) -> None:
    by = u32(shift & 31)
    for i in range(words.size):
        plane[i] = u32(words[i] >> by)


@kernel
def _put_plane(words: Array, shift: int, plane: Array) -> None:
    by = u32(shift & 31)
    for i in range(words.size):
        words[i] |= u32(u32(plane[i]) << by)


@kernel
def _take_codes(words: Array, shift: int, width: int, place: int, codes: Array) -> None:
    """Pack four sections of words into the lanes at once, which is twice as fast as one by one."""
    by, most, size = u32(shift & 31), u32((1 << width) - 1), codes.size
    step, to = u32(width & 7), u32(place & 31)
    a, b, c, d = words, words[size:], words[2 * size :], words[3 * size :]
    for i in range(size):
        lane = min(u32(d[i] >> by), most)
        lane = u32(u32(lane << step) | min(u32(c[i] >> by), most))
        lane = u32(u32(lane << step) | min(u32(b[i] >> by), most))
        lane = u32(u32(lane << step) | min(u32(a[i] >> by), most))
        codes[i] |= u32(lane << to)


@kernel
def _take_planes(words: Array, first: Array, second: Array, third: Array) -> None:
    for i in range(words.size):
        word = words[i]
        first[i], second[i], third[i] = word, u32(word >> 8), u32(word >> 16)


@kernel
def _put_planes(words: Array, first: Array, second: Array, third: Array) -> None:
    for i in range(words.size):
        words[i] |= u32(u32(first[i]) | u32(u32(second[i]) << 8) | u32(u32(third[i]) << 16))


@kernel
def _put_codes(words: Array, shift: int, limit: int, place: int, codes: Array) -> None:
    by, most, to = u32(shift & 31), u32(limit), u32(place & 31)
    for i in range(codes.size):
        words[i] = u32(u32(u32(codes[i] >> to) & most) << by)


@kernel
def _find_escapes(codes: Array, width: int, found: Array) -> int:
    """List the positions of the words whose code is all ones, in the order of their bits."""
    groups = codes.view(np.uint64)
    lowest_bits = u64(0xFFFFFFFFFFFFFFFF) // u64((1 << width) - 1)
    first, second, log_width = u64(min(width - 1, 1)), u64(width // 4 * 2), width // 2
    count = 0
    for i in range(groups.size):
        full = groups[i] & (groups[i] >> first)
        full &= (full >> second) & lowest_bits
        while full:
            bit = trailing_zeros(full)
            found[count] = ((bit & 31) >> log_width) * codes.size + 2 * i + (bit >> 5)
            count += 1
            full &= full - u64(1)
    return count


@scalar
def _write_varint(out: Array, at: int, number: Word) -> int:
    while number >= 128:
        out[at] = number & 127 | 128
        number, at = number >> 7, at + 1
    out[at] = number
    return at + 1


@scalar
def _read_varint(data: Array, at: int) -> tuple[int, int]:
    """Return a varint and the position after it. The position is negative if it is malformed."""
    number = 0
    for shift in range(0, 35, 7):
        if not 0 <= at < data.size:
            break
        number, at = number | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return number, at
    return 0, -1


@kernel
def _take_sparse(row: Array, count: int, out: Array) -> int:
    """For each word that is not zero, write how many zeros came before it, and then the word."""
    end, after, pairs = 0, 0, row.view(np.uint64)
    for start in range(0, count, _BLOCK):
        used = u64(0)
        for i in range(_BLOCK // 2):
            used |= pairs[u64((start >> 1) + i)]
        for at in range(start, start + _BLOCK if used else start):
            if row[u64(at)]:
                end = _write_varint(out, _write_varint(out, end, at - after), np.int64(row[at]))
                after = at + 1
    return end


@kernel
def _put_sparse(words: Array, data: Array) -> bool:
    at, position = 0, -1
    while at < data.size:
        gap, at = _read_varint(data, at)
        word, at = _read_varint(data, at)
        position += gap + 1
        if at < 0 or position >= words.size:
            return False
        words[position] = word
    return True


@kernel
def _take_heads(row: Array, low: int, width: int, codes: Array, out: Array, spare: Array) -> int:
    codes[:] = 0
    for section in range(0, 32 // width, 4):
        _take_codes(row[section * codes.size :], 8 * low, width, section * width, codes)
    end = 0
    for i in range(_find_escapes(codes, width, spare)):
        end = _write_varint(out, end, (np.int64(row[spare[i]]) >> 8 * low) - (1 << width) + 1)
    return end


@kernel
def _put_heads(row: Array, low: int, width: int, codes: Array, data: Array, spare: Array) -> bool:
    limit, at = (1 << width) - 1, 0
    for section in range(32 // width):
        _put_codes(row[section * codes.size :], 8 * low, limit, section * width, codes)
    for i in range(_find_escapes(codes, width, spare)):
        excess, at = _read_varint(data, at)
        row[spare[i]] = (excess + limit) << 8 * low
    return bool(at == data.size)


@kernel
def split(
    streams: Array, count: int, slots: Array, sizes: Array, forms: Array, spare: Array
) -> None:
    """Split `count` words of each stream into slots. A negative size means incompressible."""
    for stream in range(len(streams)):
        row, out, size = streams[stream], slots[stream], sizes[stream]
        words, escapes = row[:count], out[ESCAPES:].reshape(-1)
        size[:], forms[stream] = 0, 0
        used = _used_bits(words)
        if used == 0:
            continue
        row[count : count + PADDING] = 0
        sample = words[:: (count // _SAMPLE) | 1].copy()
        low, width = _choose_form(sample)
        forms[stream] = low << 4 | width
        if not forms[stream]:
            size[ESCAPES] = _take_sparse(row, count, escapes)
        elif used >> 8 * low:
            size[CODES] = _code_bytes(count, width)
            codes = out[CODES, : size[CODES]].view(np.uint32)
            size[ESCAPES] = _take_heads(row, low, width, codes, escapes, spare)
        # A float's mantissa fills three planes, which are faster to extract in one pass.
        together = 3 if low >= 3 and used & 255 else 0
        if together:
            _take_planes(words, out[0], out[1], out[2])
        for plane in range(low):
            if (used >> 8 * plane) & 255:
                if plane >= together:
                    _take_plane(words, 8 * plane, out[plane])
                size[plane] = -count if _looks_like_noise(sample, 8 * plane) else count


@kernel
def join(
    streams: Array, count: int, slots: Array, sizes: Array, forms: Array, spare: Array
) -> bool:
    """Undo `split`. If the slots are malformed, return False without reading out of bounds."""
    for stream in range(len(streams)):
        row, source, size = streams[stream], slots[stream], sizes[stream]
        words, escapes = row[:count], source[ESCAPES:].reshape(-1)[: size[ESCAPES]]
        low, width = forms[stream] >> 4, forms[stream] & 15
        if not ((low < 4 and width in (1, 2, 4)) or (low in (0, 4) and width == 0)):
            return False
        for plane in range(4):
            if size[plane] and (plane >= low or size[plane] != count):
                return False
        if size[CODES] == 0:
            words[:] = 0
            if not _put_sparse(words, escapes):
                return False
        elif size[CODES] != _code_bytes(count, width) or not _put_heads(
            row, low, width, source[CODES, : size[CODES]].view(np.uint32), escapes, spare
        ):
            return False
        together = 3 if size[0] and size[1] and size[2] else 0
        if together:
            _put_planes(words, source[0], source[1], source[2])
        for plane in range(together, 4):
            if size[plane]:
                _put_plane(words, 8 * plane, source[plane])
    return True


@kernel
def entropy(streams: Array, count: int) -> float:
    """Estimate the bits that a sample of streams needs, from the entropy of each byte plane."""
    seen = np.zeros(256, np.int32)
    total, count = 0.0, min(count, _LOG2.size - 1)
    for stream in range(len(streams)):
        words = streams[stream, :count]
        used = _used_bits(words)
        for shift in range(0, 32, 8):
            if not (used >> shift) & 255:
                continue
            seen[:] = 0
            for i in range(count):
                seen[(words[i] >> shift) & 255] += 1
            total += count * _LOG2[count]
            for byte in range(256):
                total -= seen[byte] * _LOG2[seen[byte]]
    return total
