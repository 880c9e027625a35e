"""decode(encode(x)) is x, for any bits, any constants and any floating-point mode."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdcp
from tests.helpers import assert_same, saved_form
from wdcp.codec import chunks
from wdcp.codec.choice import written_by
from wdcp.codec.predictors import PREDICTORS
from wdcp.codec.predictors.adam import Constants
from wdcp.codec.workers import Workers
from wdcp.format.dtypes import word_type
from wdcp.format.part import Term

NANS = [0x7FC00000, 0xFFC00000, 0x7F800001, 0xFFFFFFFF, 0x7FA55555]
SPECIAL = np.array([0, 1 << 31, 0x7F800000, 0xFF800000, 1, 0x7FFFFF, 0x7F7FFFFF, *NANS], np.uint32)
PATTERNS = {
    "noise": lambda rng, n: rng.integers(0, 1 << 32, n, dtype=np.uint32),
    "special": lambda rng, n: rng.choice(SPECIAL, n),
    "denormal": lambda rng, n: rng.integers(0, 1 << 23, n, dtype=np.uint32),
    "normal": lambda rng, n: rng.standard_normal(n, np.float32).view(np.uint32),
    "zero": lambda rng, n: np.zeros(n, np.uint32),
    "small": lambda rng, n: rng.geometric(0.5, n).astype(np.uint32) - 1,
}
PLAUSIBLE = Constants(0.1, 0.999, 0.001, 0.9999, -1e-3, 0.5, 1e-8, 4, 0, 1.25, 7)
# Every predictor, and those that take any type on each size of word.
CASES = [
    pytest.param(
        predictor, [dtype or fallback for dtype in predictor.dtypes], id=f"{name}-{fallback}"
    )
    for name, predictor in PREDICTORS.items()
    for fallback in (("uint8", "uint16", "uint32") if None in predictor.dtypes else ("",))
]


@contextmanager
def flushing_denormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def flushes():
    return np.array([1], np.uint32).view(np.float32)[0] * np.float32(1.5) == 0


@pytest.fixture(scope="module")
def pools():
    """Workers whose thread has the default mode, and workers whose thread flushes to zero."""
    with Workers(1) as plain, Workers(1) as flushing:
        assert not plain._pool.submit(flushes).result()
        with flushing_denormals():
            assert flushing._pool.submit(flushes).result()
        yield plain, flushing


def words(rng, count, dtype, common, rare):
    mixed = np.where(
        rng.random(count) < 0.03, PATTERNS[rare](rng, count), PATTERNS[common](rng, count)
    )
    kind = word_type(dtype)
    return (mixed if common == "small" else mixed >> 32 - 8 * kind.itemsize).astype(kind)


def round_trip(recipe, old, new, encoding, decoding):
    data, _ = encoding.run(lambda _: chunks.encode(recipe, old, new), None)
    written = written_by(recipe[0])
    state = [(old if at in written else new)[at].copy() for at in range(len(old))]
    decoding.run(lambda _: chunks.decode(recipe, data, state), None)
    assert_same(state, new)
    return data


@pytest.mark.slow
@pytest.mark.parametrize(("predictor", "dtypes"), CASES)
@settings(max_examples=120)
@given(data=st.data(), seed=st.integers(0, 1 << 32), flushing_side=st.sampled_from([0, 1]))
def test_any_bits_come_back(pools, predictor, dtypes, data, seed, flushing_side):
    rng, pattern = np.random.default_rng(seed), st.sampled_from(sorted(PATTERNS))
    count = data.draw(st.integers(1, 300) | st.sampled_from([4096, 65535, 65536]))
    old = [words(rng, count, dtype, data.draw(pattern), data.draw(pattern)) for dtype in dtypes]
    new = [words(rng, count, dtype, data.draw(pattern), data.draw(pattern)) for dtype in dtypes]
    if data.draw(st.booleans()):
        new = [before + change for before, change in zip(old, new, strict=True)]
    constants = [
        data.draw(st.just(PLAUSIBLE[at % len(PLAUSIBLE)]) | st.floats(width=32))
        for at in range(predictor.constants)
    ]
    term = Term(predictor.name, tuple(range(len(dtypes))), np.float32(constants).tobytes())

    round_trip((term,), old, new, pools[flushing_side], pools[1 - flushing_side])


@pytest.mark.parametrize(("predictor", "dtypes"), CASES)
def test_denormal_moments_encode_alike_whichever_side_flushes(pools, predictor, dtypes):
    rng = np.random.default_rng(0)
    old, new = (
        [words(rng, 5000, dtype, "denormal", "normal") for dtype in dtypes] for _ in range(2)
    )
    constants = np.resize(np.float32(PLAUSIBLE), predictor.constants).tobytes()
    recipe = (Term(predictor.name, tuple(range(len(dtypes))), constants),)

    assert round_trip(recipe, old, new, *pools) == round_trip(recipe, old, new, *pools[::-1])


@pytest.mark.parametrize("flushing_side", ["saving", "loading"])
def test_rows_that_decay_into_denormals_restore_exactly(folder, flushing_side):
    def mode(side):
        return flushing_denormals() if side == flushing_side else torch.no_grad()

    model = torch.nn.Embedding(300, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    model.weight.grad = torch.randn(300, 32)
    optimizer.step()
    for moment in ("exp_avg", "exp_avg_sq"):
        optimizer.state[model.weight][moment][10:] *= 1e-37
    with mode("saving"), wdcp.Checkpointer(folder, state) as checkpoints:
        for _ in checkpoints.steps(5):
            model.weight.grad = torch.cat([torch.randn(10, 32), torch.zeros(290, 32)])
            optimizer.step()
    with mode("loading"):
        restored = wdcp.load(folder)

    assert_same(restored, saved_form(state))


@pytest.mark.parametrize(
    "wrong",
    [{"lr": float("nan")}, {"betas": (1.0, 1.0)}, {"betas": (-3.0, 7.0)}, {"eps": float("inf")}],
)
def test_wrong_hyperparameters_cost_only_bytes(folder, wrong):
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    state, (group,) = {"model": model, "optimizer": optimizer}, optimizer.param_groups
    right = {name: group[name] for name in wrong}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for _ in checkpoints.steps(4):
            group.update(right)
            model(torch.randn(4, 64)).square().sum().backward()
            optimizer.step()
            group.update(wrong)

    assert_same(wdcp.load(folder), saved_form(state))
