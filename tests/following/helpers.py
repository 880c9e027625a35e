import time
from contextlib import contextmanager

import torch

import wdcp
from tests.helpers import assert_same, saved_form, tiny
from wdcp.repository.tasks import Task


def cast(weights, dtype):
    """What torch makes of a `state_dict` in another dtype."""
    if dtype is None:
        return weights
    return type(weights)(
        (name, one.to(dtype) if one.is_floating_point() else one) for name, one in weights.items()
    )


class Trainer:
    """Trains a tiny model one step at a time, and keeps a copy of all that it saves."""

    def __init__(self, url, run=None, **options):
        self.run, self.saved = run or tiny(), {}
        self.checkpoints = wdcp.Checkpointer(url, self.run.state, **options)
        self.step = self.checkpoints.resume()

    def advance(self, steps=1):
        for _ in range(steps):
            self.run.step()
            self.step += 1
            self.save()

    def save(self):
        self.saved[self.step] = saved_form(self.run.state)
        self.checkpoints.save(self.step, {"square": self.step**2}).result()

    def finish(self):
        self.checkpoints.start_loop(signals=())
        self.checkpoints.end_loop()

    def check(self, item, step=None, dtype=None):
        """Assert that a followed item has the model of this step, or of the newest."""
        record, state = item
        assert record.step == (self.step if step is None else step)
        assert_same(dict(state), {"model": cast(self.saved[record.step]["model"], dtype)})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.checkpoints.close()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def in_background(followed):
    """Ask for the next item on another thread. The result is None if there is no more."""
    return Task(lambda: next(followed, None), "test-follower")


@contextmanager
def warned_while_waiting(followed, caplog, text):
    """Wait for the next item, and enter the block once the follower has logged `text`."""
    waiting = in_background(followed)
    until(lambda: text in caplog.text or waiting.done())
    assert not waiting.done(), waiting.result()
    yield waiting


def evaluator(dtype=torch.bfloat16):
    """A model like the trainer's, with other weights."""
    with torch.random.fork_rng():
        return tiny(seed=9).model.to(dtype)
