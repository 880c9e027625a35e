"""The codec for the tensors that a server pushes to followers."""

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from wdcp.codec import differences
from wdcp.errors import DamagedError
from wdcp.format.dtypes import word_type

DTYPES = ["bfloat16", "float16", "float32", "float8_e4m3fn", "int64", "bool"]


def bfloat16_step(rate, count=1 << 19):
    """Weights before and after a step like Adam's, as words."""
    generator = torch.Generator().manual_seed(0)
    old = 0.1 * torch.randn(count, generator=generator)
    new = old + 0.3 * rate * torch.randn(count, generator=generator)
    return [one.bfloat16().view(torch.uint16).numpy() for one in (old, new)]


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(
    count=st.sampled_from([1, 2, 63, 1000, 40_000]),
    share=st.sampled_from([0, 0.001, 0.1, 1]),
    bits=st.integers(1, 32),
)
def test_any_change_of_any_bits_is_decoded_exactly(dtype, count, share, bits):
    random, kind = np.random.default_rng(bits), word_type(dtype)
    old = random.integers(1 << 32, size=count).astype(kind)
    change = random.integers(-(1 << bits), 1 << bits, count) * (random.random(count) < share)
    new, whole = old + change.astype(kind), np.empty_like(old)

    differences.decode(dtype, differences.encode(dtype, old, new), old)
    differences.decode_whole(differences.encode_whole(new), whole)

    assert old.tobytes() == whole.tobytes() == new.tobytes()


@pytest.mark.parametrize("rate", [1e-6, 2e-5, 6e-4])
def test_a_step_is_smaller_than_without_sorting_and_than_xor_with_zstd(rate):
    old, new = bfloat16_step(rate)
    planes = (old ^ new).view(np.uint8).reshape(-1, 2).T
    xor = sum(len(zstandard.compress(plane.tobytes())) for plane in planes)

    size = len(differences.encode("bfloat16", old, new))

    assert 1.1 * size < len(differences.encode("int16", old, new))
    assert 1.4 * size < xor


def test_a_chunk_that_is_cut_short_or_of_another_length_is_refused():
    old, new = bfloat16_step(6e-4, 20_000)
    data = differences.encode("bfloat16", old, new)

    for wrong in (b"", data[:5], data[:-1], data[: len(data) // 2], data + b"x", data + data):
        with pytest.raises(DamagedError):
            differences.decode("bfloat16", wrong, old.copy())
    for words in (old[1:].copy(), np.tile(old, 2)):
        with pytest.raises(DamagedError):
            differences.decode("bfloat16", data, words)
    with pytest.raises(DamagedError):
        differences.decode_whole(b"", old)
