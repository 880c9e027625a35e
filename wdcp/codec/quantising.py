"""The only lossy step: moves a snapshot's trained values onto grids, within the tolerance.

The grids are centred on the previous snapshot, which was quantised too and so equals what a restore
returns. Errors therefore do not accumulate. The result is then encoded losslessly.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from wdcp.codec import chunks
from wdcp.codec.choice import Sample
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.jit import Array, f32, kernel, word_bytes
from wdcp.codec.predictors import grid
from wdcp.codec.predictors.base import Floats
from wdcp.codec.roles import Roles, find_roles
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Span, Workers, batches
from wdcp.format.dtypes import Words
from wdcp.format.numbers import as_numbers
from wdcp.format.part import Pieces, Term

# For a smaller tensor, a grid's constants would take more bytes than they save.
_MIN_ELEMENTS = 32
_SAMPLE = 512
_SAMPLE_FOR_ROLES = 2048
_LANES = 256
_SMALLEST_NORMAL = 2.0**-126
# The bounds are checked in float32, and must hold in exact arithmetic too.
_MARGIN = 1 - 2.0**-16


class _Grid(NamedTuple):
    term: Term
    # Takes the old and then the new words of the term's members.
    snap: Callable[..., None]


@dataclass(frozen=True)
class _Bundle:
    pieces: Pieces
    old: list[Words]
    new: Arrays
    roles: Roles

    @property
    def measured(self) -> list[int]:
        """The members with a bound relative to their own change: the weight and a momentum."""
        return [0, self.roles.momentum] if self.roles.momentum else [0]

    def cut(self, numbers: range) -> tuple[list[Words], list[Words]]:
        where = numbers.start * CHUNK_ELEMENTS, numbers.stop * CHUNK_ELEMENTS
        old, new = (chunks.cut(self.pieces, side, *where) for side in (self.old, self.new.words))
        return old, new


def quantise(
    snapshot: Snapshot, previous: dict[Pieces, Arrays], tolerance: float, workers: Workers
) -> Snapshot:
    """Change the snapshot's words in place, and return it with the grids that they now lie on."""
    bundles = {
        pieces: _Bundle(pieces, old.words, new, _roles(pieces, old, new))
        for pieces, old in previous.items()
        if _is_training(old, new := snapshot.bundles[pieces])
        and pieces[0].dtype in grid.GRID
        and pieces[0].elements >= _MIN_ELEMENTS
    }
    squares: dict[tuple[Pieces, int], float] = defaultdict(float)
    for found in workers.map(partial(_measure, bundles), batches(bundles, CHUNK_ELEMENTS)):
        for key, square in found:
            squares[key] += square

    def grids_for(bundle: _Bundle) -> list[_Grid]:
        count = bundle.pieces[0].elements
        moves = [math.sqrt(squares[bundle.pieces, index] / count) for index in bundle.measured]
        return _grids(bundle, moves, tolerance)

    grids = workers.run(lambda _: {key: grids_for(bundles[key]) for key in bundles}, None)
    for _ in workers.map(partial(_snap, bundles, grids), batches(bundles, CHUNK_ELEMENTS)):
        pass
    quantised = {
        pieces: replace(bundle.new, grids=tuple(used.term for used in grids[pieces]))
        for pieces, bundle in bundles.items()
    }
    return replace(snapshot, bundles=snapshot.bundles | quantised)


def _is_training(old: Arrays, new: Arrays) -> bool:
    """Whether a weight is being trained. A GAN's may be frozen right now, yet have been stepped."""
    before, after = old.hints, new.hints
    if before and after:
        return new.trained or before.step != after.step
    return new.trained


def _roles(pieces: Pieces, old: Arrays, new: Arrays) -> Roles:
    """Return the roles of a weight's state, leaving out those that no grid fits."""
    if not (new.hints and new.hints.keys):
        return Roles()
    dtypes = [piece.dtype for piece in pieces]
    with np.errstate(all="ignore"):
        sample = Sample.take(old.words, new.words, _SAMPLE_FOR_ROLES)
        roles = find_roles(sample, dtypes, new.hints.keys)
    alike = all(dtypes[at] == dtypes[0] for at in (roles.first, roles.second, roles.maximum))
    if roles.first and alike:
        return roles
    # Only Adam's grid has a first moment, and only it can be followed by a maximum.
    second = 0 if roles.maximum else roles.second
    return Roles(second=second, momentum=roles.momentum or roles.first)


def _measure(
    bundles: dict[Pieces, _Bundle], batch: list[Span]
) -> list[tuple[tuple[Pieces, int], float]]:
    found = []
    for pieces, numbers in batch:
        old, new = bundles[pieces].cut(numbers)
        for member in bundles[pieces].measured:
            found.append(((pieces, member), _squared_move(old[member], new[member])))
    return found


def _snap(
    bundles: dict[Pieces, _Bundle], grids: dict[Pieces, list[_Grid]], batch: list[Span]
) -> None:
    for pieces, numbers in batch:
        for number in numbers:
            sides = bundles[pieces].cut(range(number, number + 1))
            for term, snap in grids[pieces]:
                snap(*(side[member] for side in sides for member in term.members))


@kernel
def _squared_move(old: Array, new: Array) -> float:
    """Sum the squares of the finite changes. Separate lanes let LLVM vectorise the sum."""
    sums, size = np.zeros(_LANES), word_bytes(old)
    for start in range(0, old.size, _LANES):
        before, after = old[start : start + _LANES], new[start : start + _LANES]
        for i in range(before.size):
            move = f32(grid.value(after[i], size) - grid.value(before[i], size))
            finite = np.float64(move if abs(move) < f32(np.inf) else f32(0))
            sums[i] += finite * finite
    return float(sums.sum())


def _grids(bundle: _Bundle, moves: Sequence[float], tolerance: float) -> list[_Grid]:
    # A bound must not overflow the grid's unit, or be a denormal, which rounding could widen.
    bounds = [min(tolerance * move * _MARGIN, 1e38) for move in moves]
    bounds = [bound if bound >= _SMALLEST_NORMAL else 0.0 for bound in bounds]
    grids = [_even_grid(bundle, *pair) for pair in zip(bundle.measured, bounds, strict=True)]
    if bundle.roles.first:
        grids[0] = _adam_grid(bundle, bounds[0], tolerance)
    elif bundle.roles.second:
        grids.append(_ratio_grid(bundle, tolerance))
    if bundle.roles.maximum:
        members = bundle.roles.maximum, bundle.roles.second
        term = grid.MAXIMUM[bundle.pieces[0].dtype].term((), members)
        bound = f32(_factor(tolerance) * _MARGIN)
        grids.append(_Grid(term, partial(grid.snap_maximum, bound=bound)))
    return grids


def _even_grid(bundle: _Bundle, member: int, bound: float) -> _Grid:
    term = grid.GRID[bundle.pieces[member].dtype].term([2 * bound], [member])
    return _Grid(term, partial(grid.snap, c=_constants(term), bound=f32(bound)))


def _ratio_grid(bundle: _Bundle, tolerance: float) -> _Grid:
    member, bound = bundle.roles.second, f32(_factor(tolerance) * _MARGIN)
    dtype = bundle.pieces[member].dtype
    sample = Sample.take([bundle.old[member]], [bundle.new.words[member]], _SAMPLE)
    term = grid.RATIO_GRID[dtype].term(_shift_and_unit(sample, dtype, tolerance), [member])
    return _Grid(term, partial(grid.snap_ratio, c=_constants(term), bound=bound))


def _factor(tolerance: float) -> float:
    """Return the factor by which a second moment may be off."""
    return 1 + min(2 * tolerance, 1)


def _shift_and_unit(sample: Sample, dtype: str, tolerance: float) -> tuple[int, int]:
    """Place the grid for a second moment, which is the sample's last member."""
    shifts = np.sort(sample.new[-1].astype(np.int64) - sample.old[-1])
    # Floats whose bits are `s` of a power of two apart differ by at most 1 + s times.
    unit = int(2 * (_factor(tolerance) - 1) * 0.999 * 2 ** grid.MANTISSA_BITS[dtype])
    return shifts[shifts.size // 2], max(unit, 1)


def _adam_grid(bundle: _Bundle, p_bound: float, tolerance: float) -> _Grid:
    # Training is most sensitive to errors in the first moment, and least to those in the second.
    m_bound, v_bound = tolerance / 2, _factor(tolerance)
    bounds = np.array([p_bound, m_bound * _MARGIN, v_bound * _MARGIN], np.float32)
    dtype, hints = bundle.pieces[0].dtype, bundle.new.hints
    assert hints is not None
    centred = hints.beta1 is None  # RMSprop has one decay rate, and Adam has two.
    members = 0, bundle.roles.first, bundle.roles.second
    old_words, new_words = ([side[at] for at in members] for side in (bundle.old, bundle.new.words))
    sample = Sample.take(old_words, new_words, _SAMPLE)

    def grid_with(constants: grid.Constants) -> _Grid:
        term = grid.ADAM_GRID[dtype].term(constants, members)
        snap = partial(grid.snap_adam, c=_constants(term), bounds=bounds, centred=centred)
        return _Grid(term, snap)

    with np.errstate(all="ignore"):
        eps = max(hints.eps or 1e-8, 1e-30)
        p0, m0, v0, p1, m1, v1 = (as_numbers(words, dtype) for words in sample.old + sample.new)
        root = np.sqrt(v1) + eps
        constants = grid.Constants(
            *_shift_and_unit(sample, dtype, tolerance),
            m_keep=_fit([m0 / root], m1 / root)[0],
            m_unit=2 * m_bound * _MARGIN / math.sqrt(v_bound),
            p_unit=2 * p_bound,
            eps=eps,
        )
        # Fit the weight's prediction to the quantised moments, which a restore will have.
        grid_with(constants).snap(*sample.old, *sample.new)
        m1, v1 = (as_numbers(words, dtype) for words in sample.new[1:])
        # Without decay, a weight that gets no gradient must be restored unchanged.
        decaying = p0 * bool((p0 != p1).all() if hints.weight_decay is None else hints.weight_decay)
        normed = m0 / (np.sqrt(v0) + eps), m1 / (np.sqrt(v1) + eps)
        decay, old, new = _fit([decaying, *normed], p1 - p0)
    return grid_with(constants._replace(decay=decay, old_pull=old, new_pull=new))


def _fit(features: Sequence[Floats], target: Floats) -> list[float]:
    """Fit by least squares. A poor fit makes the delta larger, but cannot break a bound."""
    rows = np.array([*features, target])
    rows[:, ~np.isfinite(rows).all(axis=0)] = 0
    products = rows @ rows.T
    gram = products[:-1, :-1]
    try:
        damped = gram + np.diag(1e-3 * gram.diagonal() + 1e-300)
        return list(np.nan_to_num(np.linalg.solve(damped, products[:-1, -1])))
    except np.linalg.LinAlgError:
        return [0.0] * len(features)


def _constants(term: Term) -> Array:
    return np.frombuffer(term.constants, np.float32).copy()
