import threading

import numpy as np

import wdcp
from wdcp.training.save import saver
from wdcp.training.save.writer import Writer


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def warnings_of_a_run(folder, monkeypatch, caplog, *, step_seconds, wait_seconds):
    """Time passes only where this says so, which keeps a busy machine out of the result."""
    clock = Clock()
    write, waited_for = Writer.write, threading.Semaphore(0)

    def slow(*arguments):
        waited_for.acquire()
        return write(*arguments)

    class WaitedFor(saver.Task):
        def ends_within(self, seconds):
            if seconds:
                clock.now += wait_seconds
                waited_for.release()
            return super().ends_within(seconds and 300)

    monkeypatch.setattr(Writer, "write", slow)
    monkeypatch.setattr(saver, "Task", WaitedFor)
    with wdcp.Checkpointer(folder, {"weights": np.zeros(10)}) as checkpoints:
        checkpoints._stats.clock = clock
        for _ in checkpoints.steps(20):
            clock.now += step_seconds
    return [one for one in caplog.messages if "waiting for earlier saves" in one]


def test_saves_that_slow_training_are_warned_of_once(folder, monkeypatch, caplog):
    [warning] = warnings_of_a_run(folder, monkeypatch, caplog, step_seconds=1, wait_seconds=3)

    assert warning.startswith("Training spends 75% of its time")


def test_a_wait_that_is_small_beside_the_step_is_not_warned_of(folder, monkeypatch, caplog):
    assert not warnings_of_a_run(folder, monkeypatch, caplog, step_seconds=60, wait_seconds=3)
