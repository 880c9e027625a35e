"""Decides when the kills come, and how often each tool saves."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

# A kill comes at the latest when this many steps have been trained from the start of its own.
KILL_MARGIN = 2


class Kill(NamedTuple):
    """A SIGKILL that comes `delay` seconds after the job first starts `step`."""

    step: int
    delay: float
    loses_machine: bool


class SaveCost(NamedTuple):
    """The seconds for which a save holds up the loop, and from its start until it is stored."""

    stall: float
    latency: float


def draw_kills(steps: int, count: int, machines: int, step_seconds: float, seed: int) -> list[Kill]:
    """Draw `count` kills evenly at random over the job. Of these, `machines` lose the machine."""
    rng = random.Random(seed)
    chosen = sorted(rng.sample(range(1, steps - KILL_MARGIN, KILL_MARGIN + 1), count))
    losing = rng.sample(chosen, machines)
    return [Kill(step, rng.random() * step_seconds, step in losing) for step in chosen]


def expected_waste(every: int, cost: SaveCost, step_seconds: float, kills_per_step: float) -> float:
    """Return the seconds that stalls and redone steps add to a step, on average.

    This is Young's model, extended to a saver that works in the background: a save waits for the
    one before, and a kill also loses the steps that were trained while a save was under way.
    """
    interval = every * step_seconds
    stall = max(cost.stall, cost.latency - interval)
    lost = interval / 2 + cost.latency - stall
    return stall / every + kills_per_step * lost


def best_interval(costs: Sequence[SaveCost], steps: int, step_seconds: float, kills: int) -> int:
    """Return the interval that wastes least.

    The first of `costs` is for saving every step, and the last is for any longer interval.
    """

    def waste(every: int) -> float:
        return expected_waste(every, costs[0 if every == 1 else -1], step_seconds, kills / steps)

    return min(range(1, steps + 1), key=waste)


def best_upload_interval(upload_steps: float, kills: Sequence[Kill]) -> int:
    """Return the steps between uploads, for a tool that cannot save to memory while it uploads.

    With uploads of length L every P steps, a lost machine costs P / 2 + L steps, and any other
    kill costs L² / 2P. Their sum is least at the P returned.
    """
    machines = sum(kill.loses_machine for kill in kills)
    others = len(kills) - machines
    return math.ceil(upload_steps * max(1, math.sqrt(others / max(machines, 1))))
