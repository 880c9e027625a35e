"""Random saves, outages, deaths, harm to the folder, rollbacks and rivals, against a model.

Forwarding runs in its own threads, so the model does not say which steps the store holds. It says
which steps the store must hold, which it may hold, and where a resume must go on from.
"""

import itertools
import random
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest

import wdcp
from tests.helpers import assert_same, catalog
from tests.repository.runs import listed
from tests.staging.links import link_to, until
from wdcp.history import plan
from wdcp.repository.client import Run
from wdcp.staging import forwarder, shipment

EVERY = 7


def state_of(version):
    """Bases point at `frozen` and into deltas for `rare`. A few deltas outweigh a base."""

    def noise(seed, bits=30):
        return np.random.default_rng(seed).integers(1 << bits, size=1000, dtype=np.int32)

    weights = noise(1) + noise([2, version], bits=24)
    return {"frozen": noise(0), "rare": noise([3, version // 4]), "weights": weights, "is": version}


@dataclass
class Saved:
    step: int
    version: int
    loss: float
    # It was only staged when its folder came to harm, or had expired before a rollback.
    may_be_lost: bool = False


class World:
    """One run, a trainer that stages in `fast`, and `line`: the saves that led to its state."""

    def __init__(self, url, fast, link, chance):
        self.url, self.fast, self.link, self.chance = url, fast, link, chance
        self.options = {"window": chance.randint(1, 4), "max_replay": chance.choice([2, 5])}
        self.options |= {"keep_every": EVERY, "keep_best": ("loss", "min", 1), "timeout": 30}
        self.line, self.durable, self.versions = [], 0, itertools.count(1)
        self.threads, self.backlogs = set(threading.enumerate()), 0
        self.start()
        self.save()
        self.wait()

    def start(self):
        self.state = state_of(0)
        self.trainer = wdcp.Checkpointer(self.url, self.state, staging=self.fast, **self.options)
        return self.resume()

    def resume(self):
        step = self.trainer.resume()
        self.line = [one for one in self.line if one.step <= step]
        if self.line:
            assert_same(self.state, state_of(self.line[-1].version))
        return step

    @property
    def newest(self):
        return self.line[-1].step if self.line else 0

    @property
    def stored(self):
        return catalog(self.url).timeline[-1].step

    def save_with(self, trainer, state):
        saved = Saved(self.newest + 1, next(self.versions), self.chance.random())
        state.update(state_of(saved.version))
        trainer.save(saved.step, {"loss": saved.loss, "version": saved.version}).result()
        self.line.append(saved)

    def save(self, most=6):
        for _ in range(self.chance.randint(1, most)):
            self.save_with(self.trainer, self.state)
            assert self.trainer.staged_step == self.newest

    def save_during_an_outage(self):
        self.save(most=1)  # A life's first save needs the store, and so do all without a folder.
        self.link.down = bool(list(self.fast.glob("*")))
        self.save(most=9)

    def outage(self):
        self.save_during_an_outage()
        self.link.down = False

    def wait(self):
        self.trainer.wait()
        assert self.trainer.durable_step == self.stored == self.newest

    def die(self):
        """End the trainer at once, as a second Ctrl-C does, with steps that are only staged."""
        self.save_during_an_outage()
        self.durable = max(self.durable, self.trainer.durable_step)
        self.link.down = True
        with suppress(wdcp.StorageError):
            self.trainer.__exit__(KeyboardInterrupt, None, None)
        until(lambda: set(threading.enumerate()) <= self.threads)
        self.link.down = False
        self.backlogs += self.stored < self.newest

    def close(self):
        self.trainer.close()
        assert self.stored == self.newest
        assert not list(self.fast.glob("*"))
        until(lambda: set(threading.enumerate()) <= self.threads)

    def harm_the_folder(self, how):
        for one in self.line[self.stored :]:
            one.may_be_lost = True
        files = sorted(self.fast.glob(f"*/{how}/*.{how[:-1]}"))
        if how == "all":
            self.fast.rename(lost := self.fast.with_name(f"lost-{next(self.versions)}"))
            shutil.rmtree(lost, ignore_errors=True)
        elif files:
            victim = files[-1] if how == "commits" else self.chance.choice(files)
            with suppress(FileNotFoundError), victim.open("r+b") as file:
                file.write(b"damage")

    def save_before_harm_is_noticed(self):
        harmed_at = self.newest
        self.save()
        for one in self.line[harmed_at:]:
            one.may_be_lost = True

    def overrule(self):
        """Roll the store back, or save to it from another machine."""
        steps = [one.step for one in catalog(self.url).timeline]
        if self.chance.random() < 0.5:
            self.durable = self.chance.choice(steps)
            wdcp.rollback(self.url, self.durable)
            self.line = self.line[: self.durable]
            for one in self.line:  # The best may have been abandoned, and the next best is gone.
                one.may_be_lost |= one.step not in steps
            return
        state, staging = state_of(0), self.chance.choice([None, self.fast.with_name("elsewhere")])
        with wdcp.Checkpointer(self.url, state, staging=staging, **self.options) as other:
            assert other.resume() == steps[-1]
            self.line = self.line[: steps[-1]]
            self.save_with(other, state)

    def restart(self):
        self.close()
        assert self.newest == self.start()

    def die_and_restart(self):
        self.die()
        assert self.newest == self.start()

    def die_and_lose_the_folder(self):
        self.die()
        self.harm_the_folder("all")
        assert self.stored == self.start()

    def die_and_damage_the_folder(self):
        self.die()
        self.harm_the_folder(self.chance.choice(["parts", "commits"]))
        assert self.stored <= self.start()
        self.save_before_harm_is_noticed()

    def die_and_be_overruled(self):
        self.die()
        self.overrule()
        assert self.newest == self.start()

    def harm_the_folder_in_use(self):
        self.save()
        self.harm_the_folder(self.chance.choice(["all", "parts", "commits"]))
        self.save_before_harm_is_noticed()
        self.wait()

    def meet_a_rival(self):
        self.wait()
        self.overrule()
        newest = self.newest
        self.trainer.save(self.trainer.staged_step + 1)
        with pytest.raises(wdcp.ConflictError):
            self.trainer.wait()
        assert self.resume() == newest

    def pin_and_sweep(self):
        with Run.open(self.url) as run, suppress(wdcp.MissingStepError):
            run.pin(self.chance.choice(run.head().catalog.timeline).step)
            run.sweep()

    def check(self):
        self.durable = max(self.durable, self.trainer.durable_step)
        held = catalog(self.url)
        versions = {one.step: one.metrics["version"] for one in held.timeline}
        newest = max(versions)
        assert newest >= self.durable
        assert versions.items() <= {one.step: one.version for one in self.line}.items()
        passed = [one for one in self.line if one.step <= newest]
        best = min(passed, key=lambda one: one.loss)
        for one in (best, *passed[EVERY - 1 :: EVERY]):
            assert one.step in versions or one.may_be_lost
        assert max(plan.replay(held, one) for one in held.timeline) <= self.options["max_replay"]
        for step, version in versions.items():
            with suppress(wdcp.MissingStepError):  # The forwarder may have moved the window on.
                assert_same(wdcp.load(self.url, step), state_of(int(version)))


EVENTS = [
    *[World.save, World.outage, World.wait] * 2,
    World.restart,
    World.die_and_restart,
    World.die_and_lose_the_folder,
    World.die_and_damage_the_folder,
    World.die_and_be_overruled,
    World.harm_the_folder_in_use,
    World.meet_a_rival,
    World.pin_and_sweep,
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_store_holds_what_the_model_says(folder, fast, monkeypatch, seed):
    # The store either follows closely or only at a wait, and a wait sends as little as it can.
    monkeypatch.setattr(forwarder, "INTERVAL_SECONDS", [0.01, 1000.0][seed % 2])
    monkeypatch.setattr(shipment, "_SPARE_SECONDS", 0.0)
    chance = random.Random(seed)
    with link_to(folder) as link:
        world = World(folder, fast, link, chance)
        for event in chance.sample(EVENTS, len(EVENTS)):
            print(event.__name__)
            event(world)
            world.check()
        world.close()

    assert world.backlogs
    with Run.open(folder) as run:
        run.sweep()
    assert listed(folder, "parts") == {*catalog(folder).parts}
