"""Agreeing on the step to stop at, or to save, without any rank waiting for another.

Before each step, a rank records its number in a shared schedule. A stop or a save is scheduled for
the highest number there. No rank has finished that step, so all of them see the request in time.
"""

from msgspec import Struct, structs


class Schedule(Struct, frozen=True, array_like=True):
    # The highest step that any rank has begun.
    begun: int
    # The latest saves that the leader has scheduled. No rank can lag by more than two saves.
    saves: tuple[int, ...]
    stop_at: int | None = None
    signal: int = 0


def first_schedule(step: int, *, save_first: bool = True) -> Schedule:
    """Return the schedule of a loop that starts with `step` finished steps."""
    return Schedule(step + 1, (step + 1 if save_first else step,))


def after_step(
    schedule: Schedule, *, step: int, stop: bool, signal: int, interval: int | None
) -> Schedule:
    """Return the schedule once a rank has finished `step`.

    Only the leader gives an `interval`, which asks for a save that many steps from now unless one
    is scheduled already. An interval of 0 asks for the earliest save that all ranks can make.
    """
    if schedule.stop_at is not None:
        return structs.replace(schedule, signal=schedule.signal or signal)
    if stop or signal:
        return structs.replace(schedule, stop_at=schedule.begun, signal=signal)
    begun, saves = max(schedule.begun, step + 1), schedule.saves
    if interval is not None and saves[-1] <= step:
        saves = (*saves[-2:], max(schedule.begun, step + interval))
    return Schedule(begun, saves)
