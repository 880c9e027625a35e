"""Any formula gives back the bits that it was given, and a malformed one is refused."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codec.test_round_trip import PATTERNS, words
from tests.helpers import assert_same
from wdcp.codec import chunks
from wdcp.codec.choice import Sample
from wdcp.codec.families import FAMILIES
from wdcp.codec.families.draft import Draft, Observed
from wdcp.codec.hints import Hints
from wdcp.codec.predictors import formula
from wdcp.codec.predictors.formula import Op
from wdcp.errors import DamagedError
from wdcp.format.part import Piece, Term

SETTING = st.none() | st.sampled_from([0.0, 1.0, 0.9, 1e-3, -2.0, 1e300, 1e-320])
HINTS = st.builds(Hints, st.just(0), st.just(()), *[SETTING] * 8)
KEEP = [(Op.OLD, 0, 0, 0), (Op.FIX, 0, 0, 0)]


class RandomPicks(dict):
    def __init__(self, rng):
        self.rng = rng

    def get(self, name, default=0):
        return self.setdefault(name, int(self.rng.integers(100)))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.describe.__name__)
@settings(max_examples=60)
@given(data=st.data(), seed=st.integers(0, 1 << 32), before=HINTS, after=HINTS)
def test_any_description_of_any_bits_comes_back(family, data, seed, before, after):
    rng, pattern = np.random.default_rng(seed), st.sampled_from(sorted(PATTERNS))
    count = data.draw(st.integers(1, 700))
    dtypes = tuple(rng.choice([*formula.SIZES], family.state + 1, p=[0.75, 0.25]).tolist())
    old, new = (
        [words(rng, count, dtype, data.draw(pattern), data.draw(pattern)) for dtype in dtypes]
        for _ in range(2)
    )
    observed = Observed(Sample(old, new), dtypes, (count,), before, after)
    with np.errstate(all="ignore"):
        term = family.describe(Draft(observed, range(len(dtypes)), RandomPicks(rng)))

    chunks.check_recipe((term,), tuple(Piece("x", dtype, (count,)) for dtype in dtypes))
    encoded, _ = chunks.encode((term,), old, new)
    chunks.decode((term,), encoded, old)
    assert_same(old, new)


@pytest.mark.parametrize(
    "term",
    [
        Term("formula", (0,), b""),
        Term("formula", (0,), struct.pack("<4BI", 4, 0, 0, 0, 1000)),
        formula.term([0], [8], KEEP, []),
        formula.term([0], [2], KEEP, []),
        formula.term([0], [], KEEP, []),
        formula.term([0, 1], [4, 4], KEEP, []),
        formula.term([0], [4], [], []),
        formula.term([0], [4], KEEP[:1], []),
        formula.term([0], [4], [*KEEP, *KEEP[1:] * 6], []),
        formula.term([0], [4], [*KEEP[:1] * 200, KEEP[1]], []),
        formula.term([0], [4], [(Op.OLD, 0, 0, 1), KEEP[1]], []),
        formula.term([0], [4], [KEEP[0], (Op.FIX, 1, 0, 0)], []),
        formula.term([0], [4], [*KEEP, (Op.FMA, 0, 0, 9)], []),
        formula.term([0], [4], [*KEEP, (Op.SHORT, 0, 0, 24)], []),
        formula.term([0], [4], [*KEEP, (Op.WIDE, 0, 0, 0)], [1.0]),
        formula.term([0], [4], [*KEEP, (len(Op), 0, 0, 0)], []),
    ],
)
def test_a_malformed_formula_is_refused(term):
    pieces = (Piece("x", "float32", (5,)),)
    chunks.check_recipe((formula.term([0], [4], KEEP, []),), pieces)

    with pytest.raises(DamagedError):
        chunks.check_recipe((term,), pieces)
