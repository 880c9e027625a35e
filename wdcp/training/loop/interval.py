"""How often `every="auto"` saves."""

import math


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
