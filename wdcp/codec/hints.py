"""What an optimizer says about itself. Hints speed up the search, and any of them may be wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

# The names that optimizers give to each setting.
_NAMES = {
    "lr": ("lr", "learning_rate"),
    "beta1": ("beta1", "beta_1", "b1", "beta"),
    "beta2": ("beta2", "beta_2", "b2", "rho", "alpha"),
    "eps": ("eps", "epsilon"),
    "weight_decay": ("weight_decay", "wd"),
    "momentum": ("momentum",),
    "dampening": ("dampening",),
    "step": ("step",),
}


class Hints(NamedTuple):
    """An optimizer's settings for one weight, at the time of a save. None means unknown."""

    # Tells apart the optimizers in one state, whose gradients may be clipped differently.
    optimizer: int
    # The keys of the optimizer's state, for the pieces that follow the weight in its bundle.
    keys: tuple[str, ...] = ()
    lr: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    eps: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    dampening: float | None = None
    step: float | None = None

    @classmethod
    def of(cls, optimizer: object, settings: Mapping[str, Any]) -> Self:
        """Pick the known settings out of a parameter group or a configuration."""
        if isinstance(betas := settings.get("betas"), Sequence):
            settings = {**settings, **dict(zip(("beta1", "beta2"), betas, strict=False))}
        found = (
            next((as_number(settings[name]) for name in names if name in settings), None)
            for names in _NAMES.values()
        )
        return cls(id(optimizer), (), *found)

    def may_follow(self, before: Self) -> bool:
        """Return False if this is known not to be exactly one step after `before`."""
        return self.step is None or before.step is None or self.step == before.step + 1


def as_number(value: Any) -> float | None:
    """Return a setting as a finite float, or None if it is anything else."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
