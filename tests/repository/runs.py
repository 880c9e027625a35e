"""Small runs whose every step has known bits, and ways to get at their stores."""

import secrets
from functools import cache

import numpy as np

import wdcp
from tests.helpers import assert_same
from wdcp.codec.workers import Workers
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import LENGTH, Index, Summary
from wdcp.format.records import Hasher, digest_of, seal
from wdcp.history.changes import Save
from wdcp.repository import url
from wdcp.repository.stores import open_store
from wdcp.training.restore.unflatten import read_values


@cache
def _noise(seed):
    return np.random.default_rng(seed).integers(1 << 30, size=2000, dtype=np.int32)


def state_at(step, version=0):
    """One tensor that bases point at, and one that makes small deltas."""
    return {
        "frozen": _noise(1).copy(),
        "weights": _noise(2) + (_noise(3) % 5 + 1) * np.int32(step + 3 * version),
        "label": (step, version),
    }


class Trainer(wdcp.Checkpointer):
    def __init__(self, url, **options):
        self.state = state_at(0)
        super().__init__(url, self.state, **options)

    def store(self, *steps, version=0, **metrics):
        for step in steps:
            self.state.update(state_at(step, version))
            self.save(step, metrics)
            self.wait()


def train(url, steps, version=0, **options):
    with Trainer(url, **options) as trainer:
        trainer.resume()
        trainer.store(*steps, version=version)


def resumed(url, **options):
    """The step and version that a new script resumes from, once its bits are shown to be right."""
    with Trainer(url, **options) as trainer:
        step = trainer.resume()
    assert_same(trainer.state, state_at(step, trainer.state["label"][1]))
    return trainer.state["label"]


def assert_restores(url, *steps, version=0, **options):
    for step in steps:
        assert_same(wdcp.load(url, step, **options), state_at(step, version))


def decoded(contents):
    with Workers(1) as workers:
        return read_values(contents, contents.state, workers, allow_pickle=False)


def listed(root, folder):
    return set(open_store(str(root)).names(folder))


def part_bytes(name, body, sealed_index, **claims):
    """A part with right digests, whatever it holds or claims."""
    fields = {
        "name": name,
        "parent": None,
        "sources": (),
        "state_bytes": 0,
        "body_size": len(body),
        "body_digest": Hasher(body).digest(),
        "index_size": len(sealed_index),
        "index_digest": digest_of(sealed_index),
    }
    summary = seal(Summary(**fields | claims))
    return body + sealed_index + summary + LENGTH.pack(len(summary))


class BareWriter:
    """Speaks to a repository with none of the Checkpointer's own checks."""

    def __init__(self, repository, **settings):
        self.repository, self._settings = repository, settings
        held = repository.head().catalog
        self._id = SaveId(held.epoch, secrets.token_hex(8), 0)
        self._resumed = held.timeline[-1].id if held.timeline else 0

    def upload(self, step, index=None, body=b"", **claims):
        self._id = self._id._replace(serial=self._id.serial + 1)
        name = part_name(self._id, 0, 0)
        index = index or seal(Index(["dict", "state", ["dict", "step", step]], 1, [], []))
        self.repository.upload(name, [part_bytes(name, body, index, **claims)])
        return Save(self._id, step, (name,), self._resumed, {}, self._settings)

    def save(self, step, *content, **claims):
        change = self.upload(step, *content, **claims)
        self.repository.commit(change)
        return change.parts[0]


class Intercepted:
    """A real store, each of whose calls goes through `hook(name, path, proceed)`."""

    def __init__(self, store, hook):
        self.root, self._store, self._hook = store.root, store, hook

    def __getattr__(self, name):
        method = getattr(self._store, name)
        return lambda path, *rest, **options: self._hook(
            name, path, lambda: method(path, *rest, **options)
        )


def intercept(monkeypatch, hook):
    """Put a hook into every store that this process opens from now on."""
    monkeypatch.setattr(url, "open_store", lambda *where: Intercepted(open_store(*where), hook))
