"""Plain Python and NumPy values come back with their types."""

import copy
import random
import struct
import tempfile
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdcp
from tests.helpers import assert_same
from tests.training.state.trips import resume, save, save_base_and_delta

TEXT = st.text(st.characters(exclude_categories=()), max_size=4)
KEYS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | st.binary(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
LEAVES = st.one_of(
    KEYS,
    st.binary(min_size=8, max_size=8).map(lambda data: struct.unpack("d", data)[0]),
    st.sampled_from([2**63 - 1, 2**63, -(2**63), 2**64, -(2**200), "\ud800", ["tensor", "x"]]),
    st.complex_numbers(allow_nan=False),
    st.binary().map(bytearray),
    st.sets(KEYS, max_size=3),
    st.lists(st.floats(width=32), max_size=3).map(torch.tensor),
    st.lists(st.integers(0, 9), max_size=3).map(np.array),
)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(KEYS, inner, max_size=3)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, deque)),
        *(dicts.map(kind) for kind in (dict, OrderedDict, lambda one: defaultdict(list, one))),
    )


TREES = st.recursive(LEAVES, containers, max_leaves=12)


@pytest.mark.slow
@settings(max_examples=60)
@given(TREES, TREES)
def test_any_tree_comes_back_with_its_types(first, second):
    with tempfile.TemporaryDirectory() as url:
        save_base_and_delta(url, {"tree": first}, {"tree": second})

        assert_same(wdcp.load(url, 1)["tree"], first)
        assert_same(resume(url, {"tree": None})["tree"], second)
        assert_same(resume(url, {"tree": copy.deepcopy(second)})["tree"], second)


def test_small_types_keep_what_equality_ignores(folder):
    values = [
        {"b": 1, "a": 2, 1: 3, "1": 4},
        Counter(a=0, b=-1),
        deque([1], maxlen=3),
        defaultdict(int, a=1),
        range(0, 0, 3),
        slice(1, None),
        Path("a/b"),
        PurePosixPath("a"),
        complex(-0.0, 0.0),
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("cuda:1"),
        np.dtype(">i2"),
    ]
    save(folder, {"values": values})
    assert repr(wdcp.load(folder)["values"]) == repr(values)


def test_keys_that_read_alike_keep_their_own_tensors(folder):
    x = {1: torch.tensor(1), "1": torch.tensor(2), "a.b": np.ones(1), "a": {"b": np.zeros(1)}}
    state = {"x": x, "x.1": torch.tensor(3), "": torch.tensor(4)}
    save(folder, state)
    assert_same(wdcp.load(folder), state)


NUMPY_TYPES = [*"?bBhHiIlLefdgFDG", ">f4", ">i8", "S3", "V5", "M8[ns]", "m8[D]"]
NUMPY_TYPES += [[("a", "<i2"), ("b", "<f8", (2,))], [("outer", [("inner", "u1")])]]


@pytest.mark.parametrize("dtype", [*map(np.dtype, NUMPY_TYPES)], ids=lambda dtype: dtype.str)
def test_numpy_arrays_of_every_type_and_order_come_back(folder, dtype):
    def state(seed):
        def make():
            data = np.random.default_rng(seed).bytes(24 * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(4, 6).copy()

        zero_dimensions = make()[0, :1].reshape(())
        return {"x": [make(), make().T, make()[::-1, ::2], make()[:0], zero_dimensions]}

    save_base_and_delta(folder, state(0), state(1))
    live = state(2)
    arrays = list(live["x"])
    resume(folder, live)

    assert_same(wdcp.load(folder, 1), state(0))
    assert_same({"x": arrays}, state(1))
    assert all(one.flags.writeable for one in wdcp.load(folder)["x"])


def test_numpy_scalars_and_text_come_back(folder):
    values = [np.dtype(code).type(1) for code in "?bBhHiIlLefdFD"]
    values += [np.datetime64("2020-01-02"), np.timedelta64("NaT"), np.void(b"ab")]
    values += [np.str_(""), np.str_("é\0"), np.bytes_(b""), np.bytes_(b"a\0"), np.array(["é", ""])]
    save(folder, {"values": values, "keys": {np.int8(1): 2}})
    assert_same(wdcp.load(folder), {"values": values, "keys": {np.int8(1): 2}})


ENGINES = [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox]
ENGINES.append(np.random.SFC64)
GENERATORS = {
    "python": (random.Random, lambda one: one.gauss(0, 1)),
    "legacy": (np.random.RandomState, lambda one: one.randn()),
    "legacy_pcg": (lambda seed: np.random.RandomState(ENGINES[1](seed)), lambda one: one.randn()),
    "bare_engine": (np.random.Philox, lambda one: one.random_raw()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda one: torch.randn(1, generator=one).item(),
    ),
} | {
    engine.__name__: (
        lambda seed, engine=engine: np.random.Generator(engine(seed)),
        lambda one: one.random(dtype=np.float32),
    )
    for engine in ENGINES
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_continues_its_sequence(folder, make, draw):
    generator, fresh = make(0), make(1)
    draw(generator)  # Leaves half a pair, or half a word, cached.
    save(folder, {"generator": generator})
    resume(folder, {"generator": fresh})
    loaded = wdcp.load(folder)["generator"]

    expected = [draw(generator) for _ in range(3)]
    assert type(loaded) is type(generator)
    assert [draw(fresh) for _ in range(3)] == [draw(loaded) for _ in range(3)] == expected
