"""Every form of stream comes back, and a malformed one is refused."""

import struct

import numpy as np
import pytest

from wdcp.codec.packing import Packer
from wdcp.codec.streams import FORMS
from wdcp.errors import DamagedError


def stream(form, blocks):
    """Pack a stream by hand from its uncompressed blocks, by slot."""
    header = bytes([form, sum(1 << slot for slot in blocks)])
    return header + b"".join(struct.pack("<I", 2 * len(one)) + one for one in blocks.values())


def unpacked(data, count):
    packer = Packer(count)
    packer.streams[:] = 0xDEADBEEF
    assert packer.unpack(memoryview(data), 0, 1, count) == len(data)
    return packer.streams[0, :count].tolist()


@pytest.mark.parametrize("count", [1000, 4096, 4099])
@pytest.mark.parametrize("form", sorted(FORMS), ids=hex)
def test_each_form_comes_back(form, count):
    rng, (low, width) = np.random.default_rng(form), divmod(form, 16)
    words = rng.integers(0, max((1 << width) - 1, 1) << 8 * low, count)
    # These few large words escape, or are all that a sparse stream holds.
    step = -31 if form else -197
    words[::step] = rng.integers(0, 1 << 32, words[::step].size)
    packer = Packer(count)
    packer.streams[:] = 0xDEADBEEF
    packer.streams[0, :count] = words

    data = packer.pack(1, count)

    assert data[0] == form
    assert unpacked(data, count) == words.tolist()


def test_planes_codes_and_escapes_add_up():
    codes = struct.pack("<II", 0xF1, 0x02)
    data = stream(0x24, {1: b"\x0a\x0b\x0c", 4: codes, 5: b"\x03"})

    assert unpacked(data, 3) == [0x010A00, 0x020B00, 0x120C00]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(stream(0x13, {}), id="unknown form"),
        pytest.param(stream(0x11, {0: b"ab"}), id="short plane"),
        pytest.param(stream(0x11, {1: b"abc"}), id="plane beyond the form"),
        pytest.param(stream(0x01, {4: bytes(4)}), id="short codes"),
        pytest.param(stream(0x40, {4: bytes(8)}), id="codes without a width"),
        pytest.param(stream(0x01, {4: b"\xff" * 8}), id="missing escapes"),
        pytest.param(stream(0x01, {4: bytes(8), 5: b"\x01"}), id="extra escape"),
        pytest.param(stream(0x00, {5: b"\x03\x01"}), id="position past the end"),
        pytest.param(stream(0x00, {5: b"\x00" + b"\x80" * 6}), id="endless varint"),
        pytest.param(stream(0x11, {0: b"abc"})[:4], id="cut short"),
    ],
)
def test_a_malformed_stream_is_refused(data):
    with pytest.raises(DamagedError):
        unpacked(data, 3)
