"""Agreeing on the step to stop at, or to save, without any rank waiting for another.

Each rank claims its next pass on a shared agenda before it begins it. So the highest claim is a
step that no rank has finished, and anything planned for that step or later reaches them all.
"""

from msgspec import Struct, structs


class Schedule(Struct, frozen=True, array_like=True):
    claimed: int
    # The latest saves that the leader has announced. No rank can lag by more than two.
    saves: tuple[int, ...]
    stop_at: int | None = None
    signal: int = 0


def first_agenda(position: int) -> Schedule:
    return Schedule(position + 1, (position + 1,))


def after_pass(
    agenda: Schedule, *, step: int, stop: bool, signal: int, interval: int | None
) -> Schedule:
    """The agenda once a rank has finished `step`. Only the leader gives an `interval`."""
    if agenda.stop_at is not None:
        return structs.replace(agenda, signal=agenda.signal or signal)
    if stop or signal:
        return structs.replace(agenda, stop_at=agenda.claimed, signal=signal)
    claimed, saves = max(agenda.claimed, step + 1), agenda.saves
    if interval and saves[-1] <= step:
        saves = (*saves[-2:], max(claimed, step + interval))
    return Schedule(claimed, saves)
