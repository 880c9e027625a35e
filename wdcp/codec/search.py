"""Finds the description of an optimizer's step that makes a sample of it smallest."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import NamedTuple, Self

from wdcp.codec.choice import plain_bits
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
    """A description, with its term for this step and the bits that it takes for each element."""

    observed: Observed
    description: Description
    draft: Draft
    term: Term
    bits: float
    # The bits that go on correcting predictions, and not on the gradient.
    misses: float
    # Those of the misses that are in the weight.
    weight_misses: float

    @property
    def is_exact(self) -> bool:
        # A gradient that is implied by its moment is never quite right, and so neither is `v`.
        allowed = _NEGLIGIBLE_BITS if self.draft.shortness else 0.2 + 0.05 * self.bits
        return self.misses < allowed and self.weight_misses < _NEGLIGIBLE_BITS

    @property
    def is_close(self) -> bool:
        # Few misses are not enough: a family may have stored most of the change as a gradient.
        return self.misses < 0.3 * self.bits and self.bits < 0.87 * self.observed.plain_bits


def search(observed: Observed, start: Trial | None) -> Trial:
    """Improve on a description, or on the best of every family if it is far from the truth."""
    trials = [improve(start, rounding=False)] if start else []
    if not (trials and trials[0].is_close):
        for description in _descriptions(observed.dtypes):
            trials.append(improve(try_out(observed, description), rounding=False))
            if trials[-1].is_exact:
                break
    least = min(trial.bits for trial in trials)
    best = next(trial for trial in trials if _CLEAR_GAIN * trial.bits <= least)
    return improve(best, rounding=True)


def _descriptions(dtypes: tuple[str, ...]) -> Iterator[Description]:
    """Yield each family with each assignment of the optimizer's state to its members."""
    state = [at for at in range(1, len(dtypes)) if dtypes[at] in formula.SIZES]
    for family in FAMILIES:
        for roles in permutations(state[: formula.MAX_MEMBERS], family.state):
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
    """Estimate a term's cost, with that of the members that it leaves out."""
    sample = observed.sample
    costs = stream_costs(term, sample.old, sample.new) * (8 / sample.new[0].size)
    left_out = [at for at in range(len(sample.new)) if at not in term.members]
    rest = plain_bits(sample, left_out)
    misses = costs[draft.corrections].sum() + rest
    # Every family codes the weight last.
    return Trial(observed, description, draft, term, costs.sum() + rest, misses, costs[-1])
