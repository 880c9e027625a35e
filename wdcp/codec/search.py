"""Finds the description of an optimizer's step that makes a sample of it smallest."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import NamedTuple, Self

from wdcp.codec.chunks import stream_costs
from wdcp.codec.families import FAMILIES, Family
from wdcp.codec.families.draft import GRADIENT_BITS, Draft, Observed
from wdcp.codec.predictors import formula
from wdcp.format.part import Term

# A description must be this much smaller to replace another. Less than that may be chance.
_CLEAR_GAIN = 0.995
_NEGLIGIBLE_BITS = 0.12


class Description(NamedTuple):
    family: Family
    # The place in the bundle of each of the family's members.
    roles: tuple[int, ...]
    picks: Mapping[str, int]

    def with_pick(self, name: str, option: int) -> Self:
        return self._replace(picks={**self.picks, name: option})


class Trial(NamedTuple):
    """A description, with its term for this step and what that costs on a sample."""

    observed: Observed
    description: Description
    draft: Draft
    term: Term
    # The bits that an element takes in the term.
    bits: float
    # Those of the bits that correct predictions, and those of them that correct the weight.
    misses: float
    weight_misses: float

    @property
    def left_out(self) -> list[int]:
        return [at for at in self.observed.moved_state if at not in self.term.members]

    @property
    def total_bits(self) -> float:
        return self.bits + sum(self.observed.plain_bits[at] for at in self.left_out)

    @property
    def is_exact(self) -> bool:
        # A gradient that is implied by its moment is never quite right, and so neither is `v`.
        allowed = _NEGLIGIBLE_BITS if self.draft.shortness else 0.4 + 0.05 * self.bits
        return self.misses < allowed and self.weight_misses < _NEGLIGIBLE_BITS

    @property
    def is_close(self) -> bool:
        # Few misses are not enough: a family may have stored most of the change as a gradient.
        plain = sum(self.observed.plain_bits[at] for at in self.term.members)
        return self.misses < 0.3 * self.bits and self.bits < 0.87 * plain


def search(observed: Observed, start: Trial | None) -> Trial:
    """Improve on a description, or on the best of every family if it leaves much unexplained."""
    trials = [improve(start, rounding=False)] if start else []
    if not (trials and trials[0].is_close and not trials[0].left_out):
        for description in _descriptions(observed):
            trials.append(trial := improve(try_out(observed, description), rounding=False))
            if trial.is_close and trial.is_exact:
                break
    least = min(trial.total_bits for trial in trials)
    best = next(trial for trial in trials if _CLEAR_GAIN * trial.total_bits <= least)
    return improve(best, rounding=True)


def _descriptions(observed: Observed) -> Iterator[Description]:
    """Yield each family with each assignment of the optimizer's state to its members."""
    for family in FAMILIES:
        for roles in permutations(observed.moved_state[: formula.MAX_MEMBERS], family.state):
            yield Description(family, (0, *roles), {})


def improve(best: Trial, *, rounding: bool) -> Trial:
    """Change one pick at a time, until a round of them makes the sample no smaller."""
    while True:
        start = best
        for name in best.draft.all_picks if rounding else best.draft.behaviours:
            # Even an exact description may be storing more bits of the gradients than they have.
            if name == GRADIENT_BITS or not best.is_exact:
                best = vary(best, name)
        if best is start:
            return best


def vary(start: Trial, name: str) -> Trial:
    """Try each alternative of one pick."""
    best, count = start, start.draft.all_picks.get(name, 0)
    for option in range(count):
        if option != start.description.picks.get(name, 0):
            trial = try_out(start.observed, start.description.with_pick(name, option))
            best = trial if trial.bits < _CLEAR_GAIN * best.bits else best
    return best


def try_out(observed: Observed, description: Description) -> Trial:
    """Work out a description's term for this step."""
    draft = Draft(observed, description.roles, description.picks)
    return measure(observed, description, draft, description.family.describe(draft))


def measure(observed: Observed, description: Description, draft: Draft, term: Term) -> Trial:
    """Estimate a term's cost on a sample."""
    sample = observed.sample
    costs = stream_costs(term, sample.old, sample.new) * (8 / sample.new[0].size)
    misses = costs[draft.corrections].sum()
    # Every family codes the weight last.
    return Trial(observed, description, draft, term, costs.sum(), misses, costs[-1])
