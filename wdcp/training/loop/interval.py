"""How often `every="auto"` saves."""

import math

# A trial of saving every step makes the loop wait for two saves before the result is known.
_TRIAL_SAVES = 2
# Trials may add this fraction of `overhead`.
_TRIAL_SHARE = 0.25
_MIN_STEPS_BETWEEN_TRIALS = 32


def shortest_interval(
    overhead: float, *, step: float, copy: float, store_consecutive: float, store_apart: float
) -> int:
    """Return the fewest steps between saves that keeps the loop's wait within `overhead`.

    The other arguments are seconds: for a training step, for the copy that the loop waits for,
    and for storing in the background. Storing takes longer when saves are not consecutive,
    because prediction then does not apply.
    """

    def steps_needed(store: float) -> int:
        # The loop waits for the copy, and for as much of the storing as training does not hide.
        seconds = max(copy / overhead, (copy + store) / (1 + overhead))
        return math.ceil(seconds / max(step, 1e-9))

    if steps_needed(store_consecutive) <= 1:
        return 1
    return max(2, steps_needed(store_apart))


def steps_between_trials(overhead: float, *, step: float, store_apart: float) -> float:
    """Return how many steps to train at a longer interval before trying every step again.

    Only a trial can show that consecutive saves have become fast enough. The more a failed trial
    would make the loop wait, the rarer trials are.
    """
    steps_lost = _TRIAL_SAVES * (store_apart / max(step, 1e-9) - 1)
    return max(_MIN_STEPS_BETWEEN_TRIALS, steps_lost / (_TRIAL_SHARE * overhead))
