"""Plans how each weight is predicted, and keeps to that plan for as long as it fits.

Weights with the same hints and shape are taken to have been stepped alike, and share a term. A
search is needed only now and then. Other saves work out the plan's constants for their own step.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wdcp.codec.choice import Sample, choose
from wdcp.codec.families.draft import GRADIENT_BITS, NUDGE, Observed
from wdcp.codec.hints import Hints
from wdcp.codec.predictors import derived, formula
from wdcp.codec.search import Description, Trial, improve, measure, search, try_out, vary
from wdcp.codec.snapshot import Arrays
from wdcp.format.part import Pieces, Recipe, Term

_SAMPLE = 1024
_SAMPLED_BUNDLES = 4
# Weights of one shape get a term of their own only if they have this many elements in all.
_WORTH_OWN_TERM = 1 << 14
# If no family suits this many shapes of an optimizer's weights, the rest do not try them all.
_THOROUGH_SHAPES = 2
# Plans last for 1, 4, 16... saves, because a run's first steps are not typical of it.
_LONGEST_PLAN = 64


@dataclass
class Predictions:
    # The recipe of each bundle that has one already, and the candidate terms for others.
    recipes: dict[Pieces, Recipe] = field(default_factory=dict)
    terms: dict[Pieces, list[Term]] = field(default_factory=dict)
    # The bundles that may be one step later, but moved in a way that no family describes well.
    unexplained: set[Pieces] = field(default_factory=set)


class _Source(NamedTuple):
    """How to make a term: its description, and the bundles whose sample gives its constants."""

    bundles: tuple[Pieces, ...]
    description: Description
    # What an element cost when the plan was made.
    bits: float


@dataclass
class _Plan:
    sources: dict[int, _Source] = field(default_factory=dict)
    # For each bundle, the numbers of the sources that it may use.
    candidates: dict[Pieces, list[int]] = field(default_factory=dict)
    # The bundles that have only one candidate, which is known to beat a plain difference.
    settled: set[Pieces] = field(default_factory=set)
    unexplained: set[Pieces] = field(default_factory=set)
    saves: int = 1
    age: int = 0


@dataclass
class _Group:
    """The bundles that have the same hints and dtypes, between two saves."""

    before: Hints
    after: Hints
    old: dict[Pieces, Arrays] = field(default_factory=dict)
    new: dict[Pieces, Arrays] = field(default_factory=dict)
    _observed: dict[tuple[Pieces, ...], Observed] = field(default_factory=dict)

    def by_shape(self) -> list[tuple[Pieces, ...]]:
        """Return the bundles of each shape. The shape that has the most elements comes first."""
        shapes: dict[Hashable, list[Pieces]] = defaultdict(list)
        for pieces in self.new:
            shapes[pieces[0].shape].append(pieces)
        return sorted(map(tuple, shapes.values()), key=_elements, reverse=True)

    def observe(self, bundles: tuple[Pieces, ...]) -> Observed:
        if bundles not in self._observed:
            # An embedding comes first, and its gradients are unlike those of layers of its shape.
            sampled = bundles[len(bundles) // 2 :][-_SAMPLED_BUNDLES:]
            count = len(self.after.keys) + 1
            sides = ((self.old[key].words[:count], self.new[key].words[:count]) for key in sampled)
            sample = Sample.pool([Sample.take(*both, _SAMPLE // len(sampled)) for both in sides])
            dtypes = tuple(piece.dtype for piece in bundles[0][:count])
            shape = bundles[0][0].shape
            self._observed[bundles] = Observed(sample, dtypes, shape, self.before, self.after)
        return self._observed[bundles]

    def derived_terms(self, pieces: Pieces) -> list[Term]:
        """List the terms for any averages and copies of a weight, which follow its state."""
        old, new = self.old[pieces].words, self.new[pieces].words
        return [
            term
            for member in range(len(self.after.keys) + 1, len(pieces))
            for term in derived.terms(member, [piece.dtype for piece in pieces], old, new)
        ]


class Planner:
    """Lasts from save to save, to remember its plans."""

    def __init__(self) -> None:
        # A group's first bundle stands for it, since its hints change with every step.
        self._plans: dict[Pieces, _Plan] = {}

    def predict(self, old: Mapping[Pieces, Arrays], new: Mapping[Pieces, Arrays]) -> Predictions:
        found = Predictions(terms={key: list(new[key].grids) for key in old if new[key].grids})
        self._plans = {key: plan for key, plan in self._plans.items() if key in new}
        for group in _groups(old, new):
            # Absurd settings and diverged values give infinities and NaN, which only cost bytes.
            with np.errstate(all="ignore"):
                plan, terms = self._plan_for(group)
            found.unexplained |= plan.unexplained
            for pieces, numbers in plan.candidates.items():
                if pieces in plan.settled:
                    found.recipes[pieces] = (terms[numbers[0]],)
                else:
                    found.terms[pieces] = [terms[n] for n in numbers] + group.derived_terms(pieces)
        return found

    def _plan_for(self, group: _Group) -> tuple[_Plan, dict[int, Term]]:
        """Return a plan, and the term of each of its sources for this step."""
        key = next(iter(group.new))
        plan = self._plans.get(key)
        if not (plan and plan.sources) or plan.candidates.keys() != group.new.keys():
            plan, trials = _make_plan(group, {})
        elif all(group.observe(source.bundles).is_unchanged for source in plan.sources.values()):
            return _Plan(), {}  # The optimizer did not step, which says nothing against the plan.
        else:
            trials = {number: _repeat(group, source) for number, source in plan.sources.items()}
            pairs = [(plan.sources[number], trial) for number, trial in trials.items()]
            # A sample's cost varies by a few percent from step to step.
            fits = all(trial.bits < 1.08 * source.bits + 0.5 for source, trial in pairs)
            plan.age += 1
            if not fits or plan.age >= plan.saves:
                saves = min(4 * plan.saves, _LONGEST_PLAN) if fits else 1
                starts = {source.bundles: trial for source, trial in reversed(pairs)}
                plan, trials = _make_plan(group, starts)
                plan.saves = saves
        self._plans[key] = plan
        return plan, {number: trial.term for number, trial in trials.items()}


def _groups(old: Mapping[Pieces, Arrays], new: Mapping[Pieces, Arrays]) -> list[_Group]:
    """Group the bundles that may be one optimizer step later."""
    groups: dict[Hashable, _Group] = {}
    for pieces, arrays in old.items():
        before, after = arrays.hints, new[pieces].hints
        if not (before and after and after.may_follow(before)) or new[pieces].grids:
            continue
        if pieces[0].dtype in formula.SIZES and pieces[0].elements and not new[pieces].unchanged:
            key = before, after, *(piece.dtype for piece in pieces[: len(after.keys) + 1])
            group = groups.get(key) or groups.setdefault(key, _Group(before, after))
            group.old[pieces], group.new[pieces] = arrays, new[pieces]
    return list(groups.values())


def _elements(bundles: tuple[Pieces, ...]) -> int:
    return sum(pieces[0].elements for pieces in bundles)


def _repeat(group: _Group, source: _Source) -> Trial:
    trial = try_out(group.observe(source.bundles), source.description.with_pick(NUDGE, 0))
    return trial if trial.is_exact else vary(trial, NUDGE)


def _make_plan(
    group: _Group, starts: Mapping[tuple[Pieces, ...], Trial]
) -> tuple[_Plan, dict[int, Trial]]:
    """Find a term for each shape, beginning from the last plan's trials where there are some."""
    plan, trials = _Plan(), list[Trial]()

    def number_of(trial: Trial, bundles: tuple[Pieces, ...]) -> int:
        terms = [one.term for one in trials]
        if trial.term in terms:
            return terms.index(trial.term)
        trials.append(trial)
        plan.sources[len(terms)] = _Source(bundles, trial.description, trial.bits)
        return len(terms)

    for bundles in group.by_shape():
        own = []
        if not trials or _elements(bundles) >= _WORTH_OWN_TERM:
            own = _best_for(group.observe(bundles), starts.get(bundles), trials)
        numbers = [number_of(trial, bundles) for trial in own] + [*range(min(len(trials), 2))]
        candidates = {trials[number].term: number for number in numbers}
        is_close = any(trial.is_close for trial in own or trials)
        for pieces in bundles:
            plan.candidates[pieces] = list(candidates.values())
            if not is_close:
                plan.unexplained.add(pieces)
                continue
            recipe = choose(list(candidates), group.old[pieces].words, group.new[pieces].words)
            if len(recipe) == 1 and recipe[0] in candidates:
                plan.candidates[pieces] = [candidates[recipe[0]]]
                plan.settled.add(pieces)
    used = {number for numbers in plan.candidates.values() for number in numbers}
    plan.sources = {number: source for number, source in plan.sources.items() if number in used}
    return plan, dict(enumerate(trials))


def _best_for(observed: Observed, start: Trial | None, others: list[Trial]) -> list[Trial]:
    """Return the best trial for one shape, and any variant of it for full-precision gradients.

    `others` are the trials of other shapes. One of their terms usually suits this shape too.
    """
    if observed.is_unchanged:
        return []
    borrowed = [measure(observed, one.description, one.draft, one.term) for one in others[:4]]
    best = min(borrowed, key=lambda trial: trial.bits, default=None)
    if best and best.is_close and best.misses < 0.5 + min(one.misses for one in others):
        best = vary(best, GRADIENT_BITS)
    elif best and len(others) >= _THOROUGH_SHAPES and not any(one.is_close for one in others):
        best = improve(best, rounding=False)
    else:
        best = search(observed, start or (best and try_out(observed, best.description)))
    if not best.draft.shortness or any(best.term == one.term for one in others):
        return [best]
    # Even under autocast, norms and embeddings have full gradients.
    return [best, try_out(observed, best.description.with_pick(GRADIENT_BITS, 0))]
