"""Kernels that split a stream of 32-bit words into byte strings for zstd, and join them again.

Each of a word's `low` lowest bytes goes to its own plane. The rest of the word, its head, is
usually tiny, so heads are packed as codes of `width` bits. A head that is too large for a code
escapes to a list of varints. If nearly all words are zero there are no codes, and that list gives
the positions of the others. The aim is to give zstd few bytes, since its cost is per byte.

The kernels use plain loops and the caller's buffers, because each NumPy function or assignment to
a slice adds tenths of a second to the first save, which compiles them.
"""

import numpy as np

from wdcp.codec.jit import (
    Array,
    Word,
    i64,
    kernel,
    nonzero_mask,
    scalar,
    shift_left,
    shift_right,
    subroutine,
    trailing_zeros,
    u32,
    u64,
)

# A stream's slots are its four planes, and then these two.
CODES, ESCAPES = 4, 5
SLOTS = 6
# A stream's form is `low << 4 | width`.
FORMS = {0, 4 << 4} | {low << 4 | width for low in range(4) for width in (1, 2, 4)}
# Words are scanned 64 at a time, so rows are padded by up to this many.
PADDING = 64
_SAMPLE = 512
_LOG2 = np.log2(np.arange(4096).clip(1))


@subroutine
def _clear(array: Array) -> None:
    for i in range(array.size):
        array[i] = 0


def code_bytes(count: int, width: int) -> int:
    return (count * width + 63) // 64 * 8


_code_bytes = scalar(code_bytes)


@subroutine
def _take_sample(words: Array, sample: Array) -> int:
    """Copy evenly spaced words, and return how many."""
    size = 0
    for i in range(0, words.size, words.size // _SAMPLE | 1):
        sample[size] = words[i]
        size += 1
    return size


@subroutine
def _choose_form(sample: Array) -> tuple[int, int]:
    """Choose the fewest planes, and then the narrowest codes, with which few words escape."""
    nonzero = 0
    for i in range(sample.size):
        nonzero += sample[i] != 0
    if nonzero * 64 <= sample.size:
        return 0, 0
    low, width = 0, 1
    while low < 4:
        smallest_escape, escapes = u32(((1 << width) - 1) << (8 * low)), 0
        for i in range(sample.size):
            escapes += sample[i] >= smallest_escape
        if escapes * 12 <= sample.size:
            return low, width
        low, width = (low, 2 * width) if width < 4 else (low + 1, 1)
    return 4, 0


@subroutine
def _looks_like_noise(sample: Array, shift: int, seen: Array) -> bool:
    """Whether equal bytes are so rare in this plane that zstd would save almost nothing."""
    _clear(seen)
    pairs = 0
    for i in range(sample.size):
        byte = (sample[i] >> shift) & 255
        pairs += seen[byte]
        seen[byte] += 1
    return bool(pairs * 200 <= sample.size * sample.size)


@subroutine
def _take_planes(words: Array, low: int, planes: Array) -> Word:
    """Fill at least `low` planes, and return the bits that are set in any word."""
    first, second, third, used = planes[0], planes[1], planes[2], u32(0)
    # A float's mantissa fills three planes, which are faster to extract in one pass.
    for i in range(words.size):
        word = words[i]
        first[i], second[i], third[i] = word, u32(word >> 8), u32(word >> 16)
        used = u32(used | word)
    if low == 4:
        for i in range(words.size):
            planes[3, i] = u32(words[i] >> 24)
    return used


@scalar
def _code(word: Word, shift: Word, limit: Word) -> Word:
    head = shift_right(word, shift)
    return head if head < limit else limit


@subroutine
def _take_codes(row: Array, low: int, width: int, codes: Array) -> None:
    """Cut the row into sections as long as `codes`, each of which gets `width` bits of a lane."""
    by, limit, step = u32(8 * low & 31), u32((1 << width) - 1), u32(width)
    _clear(codes)
    # Packing four sections at once is twice as fast as one by one.
    for section in range(0, 32 // width, 4):
        size, to = codes.size, u32(section * width)
        a = row[section * size :]
        b, c, d = a[size:], a[2 * size :], a[3 * size :]
        for i in range(size):
            lane = u32(shift_left(_code(d[i], by, limit), step) | _code(c[i], by, limit))
            lane = u32(shift_left(lane, step) | _code(b[i], by, limit))
            lane = u32(shift_left(lane, step) | _code(a[i], by, limit))
            codes[i] |= shift_left(lane, to)


@subroutine
def _find_escapes(codes: Array, width: int, found: Array) -> int:
    """List the positions of the words whose code is all ones, in the order of their bits."""
    lowest_bits = u64(0xFFFFFFFFFFFFFFFF) // u64((1 << width) - 1)
    first, second, log_width = u64(width > 1), u64(width // 4 * 2), width // 2
    count = 0
    for pair in range(codes.size // 2):
        full = u64(codes[2 * pair]) | u64(codes[2 * pair + 1]) << u64(32)
        full &= full >> first
        full &= (full >> second) & lowest_bits
        while full:
            bit = trailing_zeros(full)
            found[u64(count)] = ((bit & 31) >> log_width) * codes.size + 2 * pair + (bit >> 5)
            count += 1
            full &= full - u64(1)
    return count


@scalar
def _write_varint(out: Array, at: int, number: int) -> int:
    while number >= 128:
        out[u64(at)] = number & 127 | 128
        number, at = number >> 7, at + 1
    out[u64(at)] = number
    return at + 1


@scalar
def _read_varint(data: Array, at: int) -> tuple[int, int]:
    """Return a varint and the position after it. The position is negative if it is malformed."""
    number, shift = 0, 0
    while u64(at) < u64(data.size) and shift < 35:
        byte = data[u64(at)]
        number, at, shift = number | (byte & 127) << shift, at + 1, shift + 7
        if byte < 128:
            return number, at
    return 0, -1


@subroutine
def _take_escapes(row: Array, low: int, width: int, positions: Array, out: Array) -> int:
    """For each of these words, write by how much its head exceeds the largest code."""
    end, limit = i64(0), (1 << width) - 1
    for i in range(positions.size):
        end = _write_varint(out, end, (i64(row[positions[i]]) >> 8 * low) - limit)
    return int(end)


@subroutine
def _put_escapes(row: Array, low: int, positions: Array, data: Array) -> bool:
    at = i64(0)
    for i in range(positions.size):
        excess, at = _read_varint(data, at)
        row[positions[i]] += excess << 8 * low
    return bool(at == data.size)


@subroutine
def _take_sparse(row: Array, count: int, out: Array) -> int:
    """For each word that is not zero, write how many zeros came before it, and then the word."""
    end, after = i64(0), 0
    for start in range(0, count, 64):
        nonzero = nonzero_mask(row, start)
        while nonzero:
            at = start + trailing_zeros(nonzero)
            end = _write_varint(out, _write_varint(out, end, at - after), i64(row[at]))
            after = at + 1
            nonzero &= nonzero - u64(1)
    return int(end)


@subroutine
def _put_sparse(words: Array, data: Array) -> bool:
    at, position = i64(0), -1
    while at < data.size:
        gap, at = _read_varint(data, at)
        word, at = _read_varint(data, at)
        position += gap + 1
        if at < 0 or position >= words.size:
            return False
        words[position] |= word
    return True


@kernel
def split(
    streams: Array,
    count: int,
    forms: Array,
    sizes: Array,
    planes: Array,
    codes: Array,
    escapes: Array,
    spare: Array,
    seen: Array,
) -> None:
    """Split `count` words of each stream into slots, and set the sizes of those that it fills.

    A negative size means that the slot is incompressible.
    """
    for stream in range(len(streams)):
        row, size = streams[stream], sizes[stream]
        _clear(row[count : count + PADDING])
        sample = spare[: _take_sample(row[:count], spare)]
        low, width = _choose_form(sample)
        forms[stream] = low << 4 | width
        used = _take_planes(row[:count], low, planes[stream]) if low else u32(0xFF)
        for plane in range(low):
            if (used >> 8 * plane) & 255:
                size[plane] = -count if _looks_like_noise(sample, 8 * plane, seen) else count
        if not forms[stream]:
            size[ESCAPES] = _take_sparse(row, count, escapes[stream])
        elif used >> 8 * low:
            size[CODES] = _code_bytes(count, width)
            lanes = codes[stream][: size[CODES] // 4]
            _take_codes(row, low, width, lanes)
            positions = spare[: _find_escapes(lanes, width, spare)]
            size[ESCAPES] = _take_escapes(row, low, width, positions, escapes[stream])


@subroutine
def _put_codes_and_planes(
    words: Array, low: int, width: int, codes: Array, planes: tuple[Array, ...]
) -> None:
    by, limit = u32(8 * low & 31), u32((1 << width) - 1)
    for start in range(0, words.size, codes.size):
        section, to = words[start : start + codes.size], u32(start // codes.size * width & 31)
        a, b, c = planes[0][start:], planes[1][start:], planes[2][start:]
        for i in range(section.size):
            word = shift_left(u32(shift_right(codes[i], to) & limit), by)
            if low:
                word = u32(word | a[i] | shift_left(b[i], u32(8)) | shift_left(c[i], u32(16)))
            section[i] = word
    if low == 4:
        fourth = planes[3]
        for i in range(words.size):
            words[i] |= u32(u32(fourth[i]) << 24)


@kernel
def join(
    row: Array,
    count: int,
    form: int,
    planes: tuple[Array, ...],
    codes: Array,
    escapes: Array,
    spare: Array,
) -> bool:
    """Undo `split` for one stream, given slots of the right sizes and zeros for missing planes.

    Return False if the escapes are malformed.
    """
    words, low, width = row[:count], form >> 4, form & 15
    if codes.size:
        _put_codes_and_planes(words, low, width, codes, planes)
        return _put_escapes(row, low, spare[: _find_escapes(codes, width, spare)], escapes)
    if low:
        # With a width of zero, the lanes may hold anything.
        _put_codes_and_planes(words, low, i64(0), spare, planes)
    else:
        _clear(words)
    return _put_sparse(words, escapes)


@kernel
def entropy(streams: Array, count: int, seen: Array) -> float:
    """Estimate the bits that a sample of streams needs, from the entropy of each byte plane."""
    total, count = 0.0, count if count < _LOG2.size else _LOG2.size - 1
    for stream in range(len(streams)):
        words, used = streams[stream], 0
        for i in range(count):
            used |= words[i]
        for shift in range(0, 32, 8):
            if not (used >> shift) & 255:
                continue
            _clear(seen)
            for i in range(count):
                seen[(words[i] >> shift) & 255] += 1
            total += count * _LOG2[count]
            for byte in range(256):
                total -= seen[byte] * _LOG2[seen[byte]]
    return total
