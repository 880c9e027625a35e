"""Finds out what the optimizer did between two saves, by trying each family on a sample.

Weights with the same hints and shape are taken to have been stepped alike. The description that
won for them is remembered, so most saves only work out its constants and check that it still fits.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import numpy as np

from wdcp.codec.choice import Sample, plain_cost
from wdcp.codec.chunks import stream_costs
from wdcp.codec.families import FAMILIES, Family
from wdcp.codec.families.draft import GRADIENT_BITS, NUDGE, Draft, Observed
from wdcp.codec.predictors import derived, formula
from wdcp.codec.snapshot import Arrays
from wdcp.format.part import Pieces, Term

_SAMPLE = 1024
_SAMPLED_BUNDLES = 4
# Weights of one shape get constants of their own only if they have this many elements in all.
_WORTH_OWN_TERM = 1 << 14
# If this many terms have not suited an optimizer, its other shapes do not try every family again.
_THOROUGH_TRIALS = 2
# Searches come after 1, 4, 16... saves, because a run's first steps are not typical of it.
_MAX_WAIT = 64
# A description must be this much smaller to replace another. Less than that may be chance.
_CLEAR_GAIN = 0.995


class _Description(NamedTuple):
    family: Family
    # The place in the bundle of each of the family's members.
    roles: tuple[int, ...]
    picks: Mapping[str, int]


class _Trial(NamedTuple):
    """A description, with its term for this step and the bits that it takes for each element."""

    description: _Description
    draft: Draft
    term: Term
    bits: float
    # The bits that go on correcting predictions, and not on the gradient.
    misses: float

    @property
    def is_exact(self) -> bool:
        # A gradient that is implied by its moment is never quite right, and so neither is `v`.
        return self.misses < (0.12 if self.draft.shortness else 0.2 + 0.05 * self.bits)

    @property
    def is_close(self) -> bool:
        return self.misses < 0.3 * self.bits


@dataclass
class _Memory:
    description: _Description | None = None
    bits: float = 0.0
    wait: int = 1
    saves_until_search: int = 0


@dataclass
class Predictions:
    # The candidate terms for each bundle, likeliest first.
    terms: dict[Pieces, list[Term]] = field(default_factory=dict)
    # The bundles that are one step later, but moved in a way that no family describes well.
    unexplained: set[Pieces] = field(default_factory=set)


class Search:
    """Lasts from save to save, to remember what it found."""

    def __init__(self) -> None:
        self._memories: dict[Hashable, _Memory] = {}

    def predict(self, old: Mapping[Pieces, Arrays], new: Mapping[Pieces, Arrays]) -> Predictions:
        found = Predictions({key: list(new[key].grids) for key in old if new[key].grids})
        remembered, self._memories = self._memories, {}
        # Absurd settings and diverged values give infinities and NaN, which only cost bytes.
        with np.errstate(all="ignore"):
            for shapes in _stepped_alike(old, new):
                trials: list[_Trial] = []
                for bundles in shapes:
                    # The first bundle stands for the rest, since the hints change with every step.
                    memory = self._memories[bundles[0]] = remembered.pop(bundles[0], _Memory())
                    best = _explain(bundles, old, new, memory, trials)
                    terms = list(dict.fromkeys(one.term for one in [*best, *trials[:2]]))
                    for pieces in bundles:
                        found.terms[pieces] = terms + _derived(pieces, old[pieces], new[pieces])
                    if not any(one.is_close for one in best or trials):
                        found.unexplained.update(bundles)
        self._memories |= {key: memory for key, memory in remembered.items() if key in new}
        return found


def _stepped_alike(
    old: Mapping[Pieces, Arrays], new: Mapping[Pieces, Arrays]
) -> Iterator[list[list[Pieces]]]:
    """Group the bundles that may be one step later by their hints, and then by shape and size."""
    groups: dict[Hashable, dict[Hashable, list[Pieces]]] = defaultdict(lambda: defaultdict(list))
    for pieces, arrays in old.items():
        before, after, weight = arrays.hints, new[pieces].hints, pieces[0]
        if before and after and after.may_follow(before) and not new[pieces].grids:
            dtypes = tuple(piece.dtype for piece in pieces[: len(after.keys) + 1])
            if weight.elements and weight.dtype in formula.SIZES:
                groups[before, after, dtypes][weight.shape].append(pieces)
    for shapes in groups.values():
        yield sorted(shapes.values(), key=_elements, reverse=True)


def _elements(bundles: list[Pieces]) -> int:
    return sum(pieces[0].elements for pieces in bundles)


def _explain(
    bundles: list[Pieces],
    old: Mapping[Pieces, Arrays],
    new: Mapping[Pieces, Arrays],
    memory: _Memory,
    trials: list[_Trial],
) -> list[_Trial]:
    """Return the best trial for these bundles, and any fallback for full-precision gradients.

    `trials` are those made for larger weights with the same hints. A new one is added to them.
    """
    if trials and _elements(bundles) < _WORTH_OWN_TERM:
        return []
    observed = _observe(bundles, old, new)
    if all(map(np.array_equal, observed.sample.old, observed.sample.new)):
        return []
    tried = [_measure(observed, one.description, one.draft, one.term) for one in trials[:3]]
    usual = 1.08 * memory.bits + 0.5
    if memory.description and all(one.bits > usual for one in tried):
        again = _try(observed, _with(memory.description, NUDGE, 0))
        tried.append(again if again.is_exact else _vary(observed, again, NUDGE))
    best = min(tried, key=lambda one: one.bits, default=None)
    if best and best.bits > usual:
        memory.wait, memory.saves_until_search = 1, 0
    memory.saves_until_search -= 1
    if memory.saves_until_search < 0:
        memory.saves_until_search, memory.wait = memory.wait, min(4 * memory.wait, _MAX_WAIT)
        if best and best.is_close and any(best.term == one.term for one in trials):
            best = _vary(observed, best, GRADIENT_BITS)
        elif best and len(trials) >= _THOROUGH_TRIALS and not any(t.is_close for t in trials):
            best = _improve(observed, best, rounding=False)
        else:
            best = _search(observed, best)
    if best is None:
        return []
    memory.description, memory.bits = best.description, best.bits
    if any(best.term == one.term for one in trials):
        return [best]
    made = [best]
    if best.draft.shortness:  # Even under autocast, norms and embeddings have full gradients.
        made.append(_try(observed, _with(best.description, GRADIENT_BITS, 0)))
    trials += made
    return made


def _observe(
    bundles: list[Pieces], old: Mapping[Pieces, Arrays], new: Mapping[Pieces, Arrays]
) -> Observed:
    first, sampled = bundles[0], bundles[:: -(-len(bundles) // _SAMPLED_BUNDLES)]
    before, after = old[first].hints, new[first].hints
    assert before is not None
    assert after is not None
    count, size = len(after.keys) + 1, _SAMPLE // len(sampled)
    samples = [Sample.take(old[key].words[:count], new[key].words[:count], size) for key in sampled]
    dtypes = tuple(piece.dtype for piece in first[:count])
    return Observed(Sample.pool(samples), dtypes, first[0].shape, before, after)


def _search(observed: Observed, start: _Trial | None) -> _Trial | None:
    """Improve on a description, or on the best of every family if it is far from the truth."""
    best = start and _improve(observed, start, rounding=False)
    if not (best and best.is_close):
        for description in _descriptions(observed.dtypes):
            trial = _improve(observed, _try(observed, description), rounding=False)
            best = trial if not best or trial.bits < _CLEAR_GAIN * best.bits else best
            if best.is_exact:
                break
    return best and _improve(observed, best, rounding=True)


def _descriptions(dtypes: tuple[str, ...]) -> Iterator[_Description]:
    """Yield each family with each assignment of the optimizer's state to its members."""
    state = [at for at in range(1, len(dtypes)) if dtypes[at] in formula.SIZES]
    for family in FAMILIES:
        for roles in permutations(state[: formula.MAX_MEMBERS], family.state):
            yield _Description(family, (0, *roles), {})


def _improve(observed: Observed, best: _Trial, *, rounding: bool) -> _Trial:
    """Change one pick at a time, until a round of them makes the sample no smaller."""
    while True:
        start = best
        for name in (
            best.draft.roundings | best.draft.behaviours if rounding else best.draft.behaviours
        ):
            if rounding and best.is_exact:
                return best
            best = _vary(observed, best, name)
        if best is start:
            return best


def _vary(observed: Observed, start: _Trial, name: str) -> _Trial:
    """Try each alternative of one pick."""
    best, count = start, (start.draft.behaviours | start.draft.roundings).get(name, 0)
    for option in range(count):
        if option != start.description.picks.get(name, 0):
            trial = _try(observed, _with(start.description, name, option))
            best = trial if trial.bits < _CLEAR_GAIN * best.bits else best
    return best


def _with(description: _Description, name: str, option: int) -> _Description:
    return description._replace(picks={**description.picks, name: option})


def _try(observed: Observed, description: _Description) -> _Trial:
    """Work out a description's term for this step."""
    draft = Draft(observed, description.roles, description.picks)
    return _measure(observed, description, draft, description.family.describe(draft))


def _measure(observed: Observed, description: _Description, draft: Draft, term: Term) -> _Trial:
    sample = observed.sample
    costs = stream_costs(term, sample.old, sample.new) * (8 / sample.new[0].size)
    left_out = [at for at in range(len(sample.new)) if at not in term.members]
    rest = plain_cost(sample, left_out) * (8 / sample.new[0].size)
    misses = costs[draft.corrections].sum() + rest
    return _Trial(description, draft, term, float(costs.sum() + rest), float(misses))


def _derived(pieces: Pieces, old: Arrays, new: Arrays) -> list[Term]:
    """List the terms for any averages and copies of the weight, which follow its state."""
    members = range(len(new.hints.keys) + 1 if new.hints else 1, len(pieces))
    dtypes = [piece.dtype for piece in pieces] if members else []
    return [term for at in members for term in derived.terms(at, dtypes, old.words, new.words)]
