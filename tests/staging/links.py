"""A link to a run's folder that can be down or slow, and trainers that die while it is down."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from unittest import mock

from tests.forks import launch
from tests.repository.runs import Trainer, state_at
from wdcp.repository.stores.local import LocalStore


class Link:
    """While `down`, writes to the run fail. `written` lists the files that have got through."""

    def __init__(self, run):
        self.down, self.refused, self.seconds_per_part, self.written = False, 0, 0.0, []
        self.error = ConnectionResetError("the link is down")
        self.sizes = []
        # Writes hang while this is cleared.
        self.answers = threading.Event()
        self.answers.set()
        write = LocalStore._write

        def through_link(store, target, *rest, **options):
            if store.root != str(run):
                return write(store, target, *rest, **options)
            self.answers.wait()
            if self.down:
                self.refused += 1
                raise self.error
            time.sleep(self.seconds_per_part if target.endswith(".part") else 0)
            write(store, target, *rest, **options)
            self.sizes.append(os.path.getsize(target))
            return self.written.append(target)

        self.patch = mock.patch.object(LocalStore, "_write", through_link)

    def count(self, suffix):
        return sum(path.endswith(suffix) for path in self.written)


@contextmanager
def link_to(run):
    link = Link(run)
    with link.patch:
        yield link


def stage(trainer, *steps, version=0, **metrics):
    """Save these steps, without waiting for the store."""
    for step in steps:
        trainer.state.update(state_at(step, version))
        trainer.save(step, metrics).result()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _live(url, durable, staged, version, options):
    with link_to(url) as link:
        trainer = Trainer(url, **options)
        trainer.resume()
        trainer.store(*durable, version=version)
        link.down = True
        stage(trainer, *staged, version=version)
        os.kill(os.getpid(), signal.SIGKILL)


def live_and_die(url, durable, staged, version=0, **options):
    """In another process, make some steps durable, only stage some more, and get SIGKILL."""
    assert launch(_live, url, durable, staged, version, options) == [-signal.SIGKILL]
