"""Plans how each weight is predicted, and keeps to that plan for as long as it fits.

Weights with the same hints and shape are taken to have been stepped alike, and share a term. A
search is needed only now and then. Other saves work out the plan's constants for their own step.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from wdcp.codec.choice import Sample, choose
from wdcp.codec.families.draft import GRADIENT_BITS, NUDGE, Observed
from wdcp.codec.hints import Hints
from wdcp.codec.predictors import derived, formula
from wdcp.codec.predictors.edit import EDIT
from wdcp.codec.search import Description, Trial, improve, measure, search, try_out, vary
from wdcp.codec.snapshot import Arrays
from wdcp.format import large
from wdcp.format.part import Pieces, Recipe, Term

_SAMPLE = 1024
_SAMPLED_BUNDLES = 4
# Weights of one shape get a term of their own only if they have this many elements in all.
_WORTH_OWN_TERM = 1 << 14
# If no family suits this many shapes of an optimizer's weights, the rest do not try them all.
_THOROUGH_SHAPES = 2
# Searches come after 1, 4, 16... saves, because a run's first steps are not typical of it.
_LONGEST_WAIT = 64


@dataclass
class Predictions:
    # The recipe of each bundle that has one already, and the candidate terms for others.
    recipes: dict[Pieces, Recipe] = field(default_factory=dict)
    terms: dict[Pieces, list[Term]] = field(default_factory=dict)
    # The bundles that may be one step later, but moved in a way that no family describes well.
    unexplained: set[Pieces] = field(default_factory=set)


@dataclass
class _Finding:
    """What the searches have found for one shape of an optimizer's weights."""

    description: Description
    # What an element cost at the last search, or None if no description came close.
    bits: float | None = None
    # The number of the save at which to search again, and how long that is after the last time.
    next_search: int = 0
    wait: int = 1


class _Source(NamedTuple):
    """How to make a term: its description, and the bundles whose sample gives its constants."""

    bundles: tuple[Pieces, ...]
    description: Description
    # As in `_Finding`.
    bits: float | None


@dataclass
class _Plan:
    # The number of the save at which some search is due.
    expires: float = math.inf
    sources: dict[int, _Source] = field(default_factory=dict)
    # For each bundle, the numbers of the sources that it may use.
    candidates: dict[Pieces, list[int]] = field(default_factory=dict)
    # The bundles that have only one candidate, which is known to beat a plain difference.
    settled: set[Pieces] = field(default_factory=set)
    unexplained: set[Pieces] = field(default_factory=set)


@dataclass
class _Group:
    """The bundles that have the same hints and dtypes, between two saves."""

    before: Hints
    after: Hints
    old: dict[Pieces, Arrays] = field(default_factory=dict)
    new: dict[Pieces, Arrays] = field(default_factory=dict)
    _observed: dict[tuple[Pieces, ...], Observed | None] = field(default_factory=dict)

    def by_shape(self) -> list[tuple[Pieces, ...]]:
        """Return the bundles of each shape. The shape that has the most elements comes first."""
        shapes: dict[Hashable, list[Pieces]] = defaultdict(list)
        for pieces in self.new:
            shapes[pieces[0].shape].append(pieces)
        return sorted(map(tuple, shapes.values()), key=_elements, reverse=True)

    def observe(self, bundles: tuple[Pieces, ...]) -> Observed | None:
        """Sample those of these bundles that were stepped, or return None if none was."""
        if bundles not in self._observed:
            self._observed[bundles] = self._sample(bundles)
        return self._observed[bundles]

    def _sample(self, bundles: tuple[Pieces, ...]) -> Observed | None:
        count, wanted = len(self.after.keys) + 1, min(-(-len(bundles) // 2), _SAMPLED_BUNDLES)
        # An embedding comes first, and its gradients are unlike those of layers of its shape.
        sides = (
            (self.old[key].words[:count], self.new[key].words[:count]) for key in bundles[::-1]
        )
        samples = (Sample.take(old, new, _SAMPLE // wanted) for old, new in sides)
        moved = (one for one in samples if not all(map(np.array_equal, one.old, one.new)))
        if not (taken := list(islice(moved, wanted))):
            return None
        dtypes = tuple(piece.dtype for piece in bundles[0][:count])
        return Observed(Sample.pool(taken), dtypes, bundles[0][0].shape, self.before, self.after)

    def derived_terms(self, pieces: Pieces) -> list[Term]:
        """List the terms for any averages and copies of a weight, which follow its state."""
        old, new = self.old[pieces].words, self.new[pieces].words
        return [
            term
            for member in range(len(self.after.keys) + 1, len(pieces))
            for term in derived.terms(member, [piece.dtype for piece in pieces], old, new)
        ]


class Planner:
    """Lasts from save to save, to remember what it has found."""

    def __init__(self) -> None:
        self._saves = 0
        self._findings: dict[Hashable, _Finding] = {}
        # A group's first bundle stands for it, since its hints change with every step.
        self._plans: dict[Pieces, _Plan] = {}

    def predict(self, old: Mapping[Pieces, Arrays], new: Mapping[Pieces, Arrays]) -> Predictions:
        found = Predictions(terms={key: list(new[key].grids) for key in old if new[key].grids})
        found.recipes = dict.fromkeys(filter(_is_large_value, old), (EDIT.term(),))
        self._plans = {key: plan for key, plan in self._plans.items() if key in new}
        self._saves += 1
        for group in _groups(old, new):
            key = next(iter(group.new))
            # Absurd settings and diverged values give infinities and NaN, which only cost bytes.
            with np.errstate(all="ignore"):
                plan = self._plans.get(key)
                if not (plan and self._saves < plan.expires and (terms := _follow(plan, group))):
                    plan, terms = self._make_plan(group)
            self._plans[key] = plan
            found.unexplained |= plan.unexplained
            for pieces, numbers in plan.candidates.items():
                if pieces in plan.settled:
                    found.recipes[pieces] = (terms[numbers[0]],)
                else:
                    found.terms[pieces] = [terms[n] for n in numbers] + group.derived_terms(pieces)
        return found

    def _make_plan(self, group: _Group) -> tuple[_Plan, dict[int, Term]]:
        """Find a term for each shape. Return the plan, and the term of each of its sources."""
        plan, trials = _Plan(), list[Trial]()
        own: dict[tuple[Pieces, ...], list[Trial]] = {bundles: [] for bundles in group.by_shape()}
        for bundles in own:
            is_worthwhile = not trials or _elements(bundles) >= _WORTH_OWN_TERM
            if is_worthwhile and (observed := group.observe(bundles)):
                best, finding = self._best_for(observed, trials)
                plan.expires = min(plan.expires, finding.next_search)
                own[bundles] = [best]
                if best.draft.shortness and all(best.term != one.term for one in trials):
                    # Even under autocast, norms and embeddings have full gradients.
                    full = best.description.with_pick(GRADIENT_BITS, 0)
                    own[bundles].append(try_out(observed, full))
            for trial in own[bundles]:
                if all(trial.term != one.term for one in trials):
                    plan.sources[len(trials)] = _Source(bundles, trial.description, _usual(trial))
                    trials.append(trial)
        numbers = {trial.term: number for number, trial in enumerate(trials)}
        for bundles, best_trials in own.items():
            candidates = {one.term: numbers[one.term] for one in [*best_trials, *trials[:2]]}
            is_close = any(trial.is_close for trial in best_trials or trials)
            for pieces in bundles:
                _settle(plan, group, pieces, candidates, is_close=is_close)
        used = {number for numbers in plan.candidates.values() for number in numbers}
        plan.sources = {number: plan.sources[number] for number in used}
        return plan, {number: trials[number].term for number in used}

    def _best_for(self, observed: Observed, others: list[Trial]) -> tuple[Trial, _Finding]:
        """Return the best trial for one shape. `others` are those of the group's larger shapes."""
        key = observed.after.optimizer, observed.after.keys, observed.dtypes, observed.shape
        finding = self._findings.get(key)
        trials = [measure(observed, one.description, one.draft, one.term) for one in others[:4]]
        if finding and not any(trial.is_exact and _fits(trial, finding.bits) for trial in trials):
            trials.append(_repeat(observed, finding.description))
        # Where another shape's term does as well, it saves working out one more at each save.
        least = min((trial.total_bits for trial in trials), default=0.0)
        best = next((trial for trial in trials if trial.total_bits <= 1.005 * least), None)
        is_surprise = not (finding and best and _fits(best, finding.bits))
        if finding and best and not is_surprise and self._saves < finding.next_search:
            return best, finding

        best = _search(observed, best, others)
        finding = self._findings.setdefault(key, _Finding(best.description))
        if best.is_close:  # Otherwise this save may only have followed a gap.
            finding.description = best.description
        finding.wait = 1 if is_surprise else min(4 * finding.wait, _LONGEST_WAIT)
        finding.bits, finding.next_search = _usual(best), self._saves + finding.wait
        return best, finding


def _is_large_value(pieces: Pieces) -> bool:
    return len(pieces) == 1 and pieces[0].dtype == "uint8" and large.is_piece(pieces[0].name)


def _groups(old: Mapping[Pieces, Arrays], new: Mapping[Pieces, Arrays]) -> list[_Group]:
    """Group the bundles that may be one optimizer step later."""
    groups: dict[Hashable, _Group] = {}
    for pieces, arrays in old.items():
        after = new[pieces].hints
        # A checkpoint stores no hints, so after a resume the present ones stand in for the old.
        before = arrays.hints or (after and after._replace(step=None))
        if not (before and after and after.may_follow(before)) or new[pieces].grids:
            continue
        if pieces[0].dtype in formula.SIZES and pieces[0].elements and not new[pieces].unchanged:
            key = before, after, *(piece.dtype for piece in pieces[: len(after.keys) + 1])
            group = groups.get(key) or groups.setdefault(key, _Group(before, after))
            group.old[pieces], group.new[pieces] = arrays, new[pieces]
    return list(groups.values())


def _elements(bundles: tuple[Pieces, ...]) -> int:
    return sum(pieces[0].elements for pieces in bundles)


def _follow(plan: _Plan, group: _Group) -> dict[int, Term]:
    """Work out the term of each of a plan's sources. Return none if the plan no longer fits."""
    if plan.candidates.keys() != group.new.keys():
        return {}
    terms = {}
    for number, source in plan.sources.items():
        observed = group.observe(source.bundles)
        if not (observed and _fits(trial := _repeat(observed, source.description), source.bits)):
            return {}
        terms[number] = trial.term
    return terms


def _repeat(observed: Observed, description: Description) -> Trial:
    trial = try_out(observed, description.with_pick(NUDGE, 0))
    return trial if trial.is_exact else vary(trial, NUDGE)


def _usual(trial: Trial) -> float | None:
    return trial.bits if trial.is_close else None


def _fits(trial: Trial, usual: float | None) -> bool:
    """Return whether a trial does about as well as usual. A sample's cost varies a little."""
    return not trial.is_close if usual is None else trial.bits < 1.08 * usual + 0.5


def _search(observed: Observed, start: Trial | None, others: list[Trial]) -> Trial:
    """Search for one shape, but no further than is useful after the searches for the `others`."""
    if not (start and others):
        return search(observed, start)
    is_borrowed = any(start.term == one.term for one in others)
    if is_borrowed and start.is_close and start.misses < 0.5 + min(one.misses for one in others):
        return vary(start, GRADIENT_BITS)
    own = try_out(observed, start.description)
    if len(others) >= _THOROUGH_SHAPES and not any(one.is_close for one in others):
        return improve(own, rounding=False)
    return search(observed, own)


def _settle(
    plan: _Plan, group: _Group, pieces: Pieces, candidates: dict[Term, int], *, is_close: bool
) -> None:
    """Add a bundle to a plan, with the one term that suits it best if that is clear."""
    plan.candidates[pieces] = list(candidates.values())
    if not is_close:
        plan.unexplained.add(pieces)
        return
    recipe = choose(list(candidates), group.old[pieces].words, group.new[pieces].words)
    if len(recipe) == 1 and recipe[0] in candidates:
        plan.candidates[pieces] = [candidates[recipe[0]]]
        plan.settled.add(pieces)
