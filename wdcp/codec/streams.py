"""Kernels that cut a stream of 32-bit words into byte strings fit for zstd, and join them again.

The `low` bytes of each word go to one plane each. What is left above them, the head, is mostly
tiny, so many heads share a word as codes of `width` bits. A head too large for its code
escapes to a list of varints. zstd is slow by the byte, and this gives it few.
"""

import numpy as np

from wdcp.codec.jit import Array, kernel, trailing_zeros, u32, u64

CODES, ESCAPES = 4, 5
SLOTS = 6
# Codes are scanned eight bytes at a time, so rows are padded by up to this many words.
PADDING = 64
_SAMPLE = 512
_LOG2 = np.log2(np.arange(4096).clip(1))


@kernel
def _code_bytes(count: int, width: int) -> int:
    return (count * width + 63) // 64 * 8


@kernel
def _choose_form(sample: Array) -> tuple[int, int]:
    """The fewest planes, then the narrowest codes, from which few words escape."""
    for low in range(4):
        for width in (1, 2, 4):
            smallest_escape = u32(((1 << width) - 1) << (8 * low))
            escapes = 0
            for i in range(sample.size):
                escapes += sample[i] >= smallest_escape
            if escapes * 64 <= sample.size * width:
                return low, width
    return 4, 0


@kernel
def _looks_like_noise(sample: Array, shift: int) -> bool:
    """Whether equal bytes are so rare in this plane that zstd would save next to nothing."""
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
def _take_codes(words: Array, shift: int, limit: int, place: int, codes: Array) -> None:
    by, most, to = u32(shift & 31), u32(limit), u32(place & 31)
    for i in range(codes.size):
        codes[i] |= u32(min(u32(words[i] >> by), most) << to)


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


@kernel
def split(
    streams: Array, count: int, slots: Array, sizes: Array, forms: Array, spare: Array
) -> None:
    """Cut `count` words of each stream into its slots. A negative size marks a slot as noise."""
    for stream in range(len(streams)):
        row, out, size = streams[stream], slots[stream], sizes[stream]
        words = row[:count]
        size[:] = 0
        sample = words[:: (count // _SAMPLE) | 1].copy()
        low, width = _choose_form(sample)
        forms[stream] = low << 4 | width
        used = _used_bits(words)
        for plane in range(low):
            if (used >> 8 * plane) & 255:
                _take_plane(words, 8 * plane, out[plane])
                size[plane] = -count if _looks_like_noise(sample, 8 * plane) else count
        if not used >> 8 * low:
            continue
        size[CODES] = _code_bytes(count, width)
        limit, codes = (1 << width) - 1, out[CODES, : size[CODES]].view(np.uint32)
        row[count : count + PADDING] = 0
        codes[:] = 0
        for section in range(32 // width):
            _take_codes(row[section * codes.size :], 8 * low, limit, section * width, codes)
        escapes, end = out[ESCAPES:].reshape(-1), 0
        for i in range(_find_escapes(codes, width, spare)):
            excess = (np.int64(row[spare[i]]) >> 8 * low) - limit
            while excess >= 128:
                escapes[end] = excess & 127 | 128
                excess, end = excess >> 7, end + 1
            escapes[end] = excess
            end += 1
        size[ESCAPES] = end


@kernel
def join(
    streams: Array, count: int, slots: Array, sizes: Array, forms: Array, spare: Array
) -> bool:
    """Undo `split`. Return False, having read nothing out of bounds, if the slots make no sense."""
    for stream in range(len(streams)):
        row, source, size = streams[stream], slots[stream], sizes[stream]
        low, width = forms[stream] >> 4, forms[stream] & 15
        if not ((low < 4 and width in (1, 2, 4)) or (low == 4 and width == 0)):
            return False
        if size[CODES] == 0:
            row[:count] = 0
        elif size[CODES] != _code_bytes(count, width):
            return False
        else:
            limit, codes = (1 << width) - 1, source[CODES, : size[CODES]].view(np.uint32)
            for section in range(32 // width):
                _put_codes(row[section * codes.size :], 8 * low, limit, section * width, codes)
            escapes, at = source[ESCAPES:].reshape(-1), 0
            for i in range(_find_escapes(codes, width, spare)):
                excess, shift, more = 0, 0, True
                while more:
                    if at == size[ESCAPES] or shift > 28:
                        return False
                    excess |= (escapes[at] & 127) << shift
                    more, at, shift = escapes[at] >= 128, at + 1, shift + 7
                row[spare[i]] = (excess + limit) << 8 * low
        for plane in range(4):
            if size[plane]:
                if plane >= low or size[plane] != count:
                    return False
                _put_plane(row[:count], 8 * plane, source[plane])
    return True


@kernel
def entropy(streams: Array, count: int) -> float:
    """Estimate the bits that a sample of streams needs: the entropy of each byte plane."""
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
