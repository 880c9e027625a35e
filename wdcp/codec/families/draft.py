"""What a family writes its step with: the members, the picks to make, and a sample to fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np

from wdcp.codec.choice import Sample, plain_bits
from wdcp.codec.families.expressions import Expression, Value, apply, evaluate, to_term
from wdcp.codec.hints import Hints
from wdcp.codec.predictors import formula
from wdcp.codec.predictors.base import Floats, Predictor, Shortness
from wdcp.codec.predictors.formula import Op
from wdcp.codec.predictors.gradient import find_scale
from wdcp.format.numbers import as_numbers
from wdcp.format.part import Term

T = TypeVar("T")

# The pick of how many mantissa bits the gradients have. Its first option is all of them.
GRADIENT_BITS = "gradient bits"
# The pick of how many floats an estimated scale is off by. It holds for one step only.
NUDGE = "nudge"

_PRECISE_VALUES = 32


@dataclass(frozen=True)
class Observed:
    """A sample of weights and their optimizer state, before and after one step."""

    sample: Sample
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]
    before: Hints
    after: Hints

    @cached_property
    def moved_state(self) -> list[int]:
        """The members of the optimizer's state that changed, and that a formula can take."""
        old, new = self.sample.old, self.sample.new
        usable = (at for at in range(1, len(new)) if self.dtypes[at] in formula.SIZES)
        return [at for at in usable if not np.array_equal(old[at], new[at])]

    @cached_property
    def numbers(self) -> list[dict[int, Floats]]:
        """The old and the new values of each member that a formula can take."""
        usable = {at: dtype for at, dtype in enumerate(self.dtypes) if dtype in formula.SIZES}
        return [
            {at: as_numbers(side[at], dtype) for at, dtype in usable.items()}
            for side in (self.sample.old, self.sample.new)
        ]

    @cached_property
    def plain_bits(self) -> list[float]:
        """The bits that an element of each member takes without a prediction."""
        return [plain_bits(self.sample, member) for member in range(len(self.dtypes))]


class Draft:
    """One attempt at describing a step. Member 0 is the weight, and the rest are its state.

    `roles` gives each member's place in the bundle. `picks` says which alternative to take at each
    point where implementations differ, and is the first where it is silent.
    """

    def __init__(self, observed: Observed, roles: Sequence[int], picks: Mapping[str, int]) -> None:
        self.observed, self._roles, self._picks = observed, roles, picks
        self.dtypes = tuple(observed.dtypes[role] for role in roles)
        self.old = [Expression(Op.OLD, operand=member) for member in range(len(roles))]
        # The new values may be used only in the estimate of a short value, and in fits.
        self.new = [Expression(Op.NEW, operand=member) for member in range(len(roles))]
        # How many alternatives each pick had, for those that were met.
        self.behaviours: dict[str, int] = {}
        self.roundings: dict[str, int] = {}
        self.shortness: Shortness | None = None
        # For each stream, whether it corrects a prediction or holds what cannot be predicted.
        self.corrections: list[bool] = []
        self._results: list[Expression] = []
        # If a scheduler runs after the optimizer, the step used the earlier save's settings.
        self.hints = self.pick("settings", observed.before, observed.after)

    @property
    def all_picks(self) -> dict[str, int]:
        return self.roundings | self.behaviours

    def pick(self, name: str, *options: T) -> T:
        """Choose between behaviours, such as Nesterov's momentum and the ordinary kind."""
        self.behaviours[name] = len(options)
        return options[self._picks.get(name, 0) % len(options)]

    def rounding(self, name: str, *options: T) -> T:
        """Choose between ways to work out the same thing, which differ in the last bits."""
        self.roundings[name] = len(options)
        return options[self._picks.get(name, 0) % len(options)]

    def setting(self, name: str, *candidates: float | None) -> float:
        """Choose between hints and usual values, leaving out the hints that are unknown."""
        return self.pick(name, *dict.fromkeys(one for one in candidates if one is not None))

    def rounds_by_default(self) -> bool:
        """Return whether each rounding so far is the first, which is torch's on a CPU."""
        return not any(self._picks.get(name) for name in self.roundings)

    def stored(self, value: Expression, member: int) -> Expression:
        """Round a result to a member's dtype, as storing it between two kernels does."""
        is_short = self.dtypes[member] == "bfloat16"
        return apply(Op.BFLOAT16, value) if is_short and not self.is_fused() else value

    def is_fused(self) -> bool:
        """Return whether one kernel does the whole step, keeping its results in float32."""
        return "bfloat16" in self.dtypes and self.pick("fused", False, True)

    def fix(self, member: int, predicted: Expression) -> Expression:
        """Code a member as its difference from a prediction. Return its exact new value."""
        self.corrections.append(True)
        self._results.append(apply(Op.FIX, predicted, operand=member))
        return self._results[-1]

    def moment(self, member: int, idle: Expression) -> Expression:
        """Code a member against its value without a gradient. Return its exact new value."""
        self.corrections.append(False)
        self._results.append(apply(Op.MOMENT, idle, operand=member))
        return self._results[-1]

    def short(self, estimate: Expression, ceiling: Value, mantissa_bits: int) -> Expression:
        """Store a value that the state does not hold, which is mostly a little below `ceiling`."""
        self.corrections.append(False)
        return apply(Op.SHORT, estimate, ceiling, operand=mantissa_bits)

    def term(self) -> Term:
        sizes = [formula.SIZES[dtype] for dtype in self.dtypes]
        return to_term(self._results, self._roles, sizes)

    def compiled(self, predictor: Predictor, constants: Sequence[float]) -> Term:
        """Return a term for a predictor that does the same arithmetic as this draft, faster."""
        return predictor.term(constants, self._roles)

    def values(self, expression: Expression) -> Floats:
        old, new = ([side[role] for role in self._roles] for side in self.observed.numbers)
        return evaluate(expression, old, new)

    def size(self, member: int) -> Floats:
        """Return a measure of a member's values, to which their rounding is proportional."""
        sizes: Floats = np.abs(self.values(self.old[member])) + np.abs(
            self.values(self.new[member])
        )
        return sizes

    def ceiling(self, expression: Expression) -> float:
        """Return a number that few values of an expression exceed."""
        return 4 * float(np.nan_to_num(np.abs(self.values(expression))).max())

    def scale(self, expression: Expression, noise: Floats) -> float:
        """Find the factor by which an expression's values are short floats, or return 0."""
        values = self.values(expression)
        precision = np.nan_to_num(np.abs(values) / noise)
        precise = values[np.argsort(-precision)[:_PRECISE_VALUES]]
        scale = _find_scale(precise.astype(np.float32).tobytes())
        if scale in (0, 1):
            return scale
        # That came from one rounded value. The median of all that agree with it is closer.
        mantissas = np.frexp(precise / scale)[0] * 2**11
        errors = mantissas / np.rint(mantissas)
        agreeing = np.sort(errors[np.abs(errors - 1) < 2e-6])
        closer = np.float32(scale * agreeing[agreeing.size // 2] if agreeing.size else scale)
        return float(closer + self.pick(NUDGE, 0, -1, 1) * np.spacing(closer))

    def fit(self, target: Expression, features: Iterable[Expression], noise: Floats) -> list[float]:
        """Return the factors by which the features add up to the target, by least squares."""
        table = np.array([self.values(one) for one in (*features, target)]) / noise
        return _fit(table.tobytes(), len(table))


# A search asks the same of these two functions for most of its drafts, so they remember answers.
@lru_cache(maxsize=16)
def _find_scale(values: bytes) -> float:
    return find_scale(np.frombuffer(values, np.float32).copy())


@lru_cache(maxsize=16)
def _fit(table: bytes, columns: int) -> list[float]:
    rows = np.frombuffer(table).reshape(columns, -1).T
    rows = rows[np.isfinite(rows).all(axis=1)]
    factors = _least_squares(rows)
    # Fit again without the worst rows: a mask or a clamp may have changed some values.
    errors = np.abs(rows[:, :-1] @ factors - rows[:, -1])
    return list(_least_squares(rows[np.argsort(errors)[: errors.size - errors.size // 8]]))


def _least_squares(rows: Floats) -> Floats:
    features, target = rows[:, :-1], rows[:, -1]
    norms = np.abs(features).max(axis=0, initial=1e-300)
    try:
        factors: Floats = np.linalg.lstsq(features / norms, target, rcond=1e-10)[0] / norms
    except np.linalg.LinAlgError:
        return np.zeros(norms.size)
    return factors
