"""Round trips through a real run."""

import wdcp
from tests.helpers import replays


def save(url, state, step=1, **options):
    with wdcp.Checkpointer(url, state, **options) as checkpoints:
        checkpoints.save(step)


def resume(url, state, skip=(), **options):
    with wdcp.Checkpointer(url, state, **options) as checkpoints:
        checkpoints.resume(skip)
    return state


def save_base_and_delta(url, first, second):
    """Save `first` as step 1, and `second` on top of it as step 2."""
    state = dict(first)
    with wdcp.Checkpointer(url, state) as checkpoints:
        checkpoints.save(1)
        state.update(second)
        checkpoints.save(2)
    assert replays(url) == {1: 0, 2: 1}
