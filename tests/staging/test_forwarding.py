"""Saves go to the staging folder, and the store trails."""

import errno

import numpy as np
import pytest

import wdcp
from tests.helpers import (
    assert_same,
    catalog,
    files,
    no_warnings,
    replays,
    saved_form,
    snippets,
    steps,
    tiny,
    verified,
)
from tests.repository.runs import Trainer, assert_restores, decoded, resumed, train
from tests.staging.links import stage, until
from wdcp.codec.workers import Workers
from wdcp.reader.checkpoint import opened
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection
from wdcp.repository.stores.local import LocalStore
from wdcp.staging import forwarder
from wdcp.staging.repository import StagedRepository
from wdcp.staging.shipment import LocalParts, next_shipment


@no_warnings()
def test_a_clean_run_ends_as_it_would_without_staging(anywhere, fast):
    with Trainer(anywhere.url, staging=fast, window=4, max_replay=3, keep_every=5) as trainer:
        stage(trainer, *range(1, 15))
        assert trainer.staged_step == 14

    assert trainer.durable_step == 14
    assert {5, 10, 11, 12, 13, 14} <= {*steps(anywhere.url)}
    assert_restores(anywhere.url, *steps(anywhere.url))
    assert not verified(anywhere.url).damaged
    assert not list(fast.iterdir())
    train(anywhere.url, [15])
    assert resumed(anywhere.url, staging=fast) == (15, 0)


def test_saves_go_on_while_the_store_is_down(folder, fast, link):
    with Trainer(folder, staging=fast) as trainer:
        trainer.store(1)
        link.down = True
        stage(trainer, *range(2, 8))
        stats = trainer.stats

        assert (trainer.durable_step, trainer.staged_step) == (1, 7)
        assert (stats.lag_steps, stats.staged_lag_steps) == (6, 0)
        assert steps(folder) == [1]
        (staged_run,) = fast.iterdir()
        assert_restores(staged_run, 7)
        link.down = False
    assert steps(folder) == [*range(1, 8)]


def test_the_store_catches_up_without_a_wait_and_with_few_commits(folder, fast, link, monkeypatch):
    monkeypatch.setattr(forwarder, "INTERVAL_SECONDS", 0.2)
    with Trainer(folder, staging=fast) as trainer:
        trainer.store(1)
        link.down = True
        stage(trainer, *range(2, 12))
        until(lambda: link.refused)
        link.down = False
        until(lambda: trainer.durable_step == 11)

        assert trainer.stats.lag_seconds > trainer.stats.staged_lag_seconds
        assert link.count(".commit") <= 3
        assert_restores(folder, *range(1, 12))


def test_a_store_that_is_behind_skips_steps_but_no_milestone_or_best(folder, fast, link):
    options = {"window": 3, "max_replay": 4, "keep_every": 25, "keep_best": ("loss", "min", 1)}
    with Trainer(folder, staging=fast, **options) as trainer:
        trainer.store(1)
        link.down = True
        for step in range(2, 70):
            stage(trainer, step, loss=abs(step - 33))
        # The window's chains, two milestones, the best with its chain, and the frozen tensor.
        assert sum(path.endswith(".part") for path in files(fast)) <= 16
        link.down = False

    assert {25, 33, 50, 69} <= {*steps(folder)}
    assert [one.step for one in catalog(folder).timeline if one.pinned] == [25, 50]
    assert link.count(".part") <= 16
    assert_restores(folder, *steps(folder))
    assert not verified(folder).damaged


def test_milestones_leave_the_folder_once_they_are_stored(folder, fast):
    with Trainer(folder, staging=fast, window=1, keep_every=2) as trainer:
        trainer.store(*range(1, 20))
        assert sum(path.endswith(".part") for path in files(fast)) <= 4

    assert {*range(2, 20, 2)} <= {*steps(folder)}


def test_a_wait_on_a_slow_link_sends_a_base_in_place_of_larger_deltas(folder, fast, link):
    rng = np.random.default_rng(0)
    state = {"frozen": rng.random(50_000), "weights": rng.integers(1 << 30, size=5000)}

    def save(*numbers):
        for step in numbers:
            state["weights"] += rng.integers(1 << 22, size=5000)
            checkpoints.save(step).result()

    with wdcp.Checkpointer(folder, state, staging=fast, max_replay=12) as checkpoints:
        save(*range(14))
        checkpoints.wait()
        link.seconds_per_part = 1.0
        save(14)
        checkpoints.wait()  # This shows how slow the link is.
        link.seconds_per_part, before = 0.0, link.count(".part")
        save(*range(15, 24))
        checkpoints.wait()

        held = catalog(folder)
        assert (link.count(".part") - before, replays(folder)[23]) == (1, 0)
        assert held.parts[held.timeline[-1].parts[0]].size < state["weights"].nbytes
        assert_same(wdcp.load(folder), state)
        save(*range(24, 30))
    assert_same(wdcp.load(folder), state)
    assert not verified(folder).damaged


def test_a_wait_during_an_outage_fails_and_a_later_one_works(folder, fast, link):
    with Trainer(folder, staging=fast, timeout=1) as trainer:
        trainer.store(1)
        link.down = True
        stage(trainer, 2)
        with pytest.raises(wdcp.UnavailableError):
            trainer.wait()
        assert link.refused
        link.down = False
        trainer.wait()
        assert trainer.durable_step == 2


@no_warnings()
def test_training_with_a_tolerance_is_staged_and_ends_finished(folder, fast):
    run = tiny()
    with wdcp.Checkpointer(folder, run.state, staging=fast, tolerance=0.25) as checkpoints:
        for _ in checkpoints.steps(8, every=2):
            run.step()

    held = catalog(folder)
    assert [one.exact for one in held.timeline] == [True, False, False, True]
    assert held.finished
    assert_same(wdcp.load(folder), saved_form(run.state))


@pytest.mark.parametrize("staging", ["", " ", "s3://bucket/fast", 7, True, "{run}", "{run}/fast"])
def test_what_cannot_be_a_staging_folder_is_refused(folder, staging):
    given = staging.format(run=folder) if isinstance(staging, str) else staging

    with pytest.raises(wdcp.UsageError, match="staging must be a folder"):
        wdcp.Checkpointer(folder, {}, staging=given)


def test_a_base_never_points_into_a_part_that_the_store_holds_compacted(folder, fast, link):
    rng = np.random.default_rng(0)
    state = {"weights": rng.integers(1 << 30, size=5000)}

    def save(*numbers):
        for step in numbers:
            state["weights"] += rng.integers(1 << 26, size=5000)
            checkpoints.save(step).result()

    with wdcp.Checkpointer(folder, state, staging=fast, keep_every=11, timeout=15) as checkpoints:
        link.seconds_per_part = 1.0
        save(0)
        checkpoints.wait()  # This shows how slow the link is.
        link.seconds_per_part = 0.0
        save(*range(1, 10))
        state["added"] = rng.integers(1 << 30, size=5000)
        save(10)
        checkpoints.wait()
        assert replays(folder)[10] == 0
        link.down = True
        save(11)  # A base, which reuses the added tensor from the staged step 10.
        with Run.open(folder) as store, Workers(1) as workers:
            both = Run(StagedRepository(str(fast), store, workers), str(folder))
            with opened(both, Selection(11)) as contents:
                assert_same(decoded(contents), state)
        link.down = False
        checkpoints.wait()
        checkpoints.resume()
        save(*range(12, 23))
    assert_same(wdcp.load(folder), state)
    assert not verified(folder).damaged


def test_forwarding_goes_on_once_the_store_stops_refusing(folder, fast, link):
    with Trainer(folder, staging=fast) as trainer:
        trainer.store(1)
        link.down, link.error = True, PermissionError(errno.EACCES, "Permission denied")
        with pytest.raises(wdcp.StorageError, match="Permission denied"):
            trainer.store(2)
        link.down = False
        trainer.wait()
        trainer.store(3)
    assert steps(folder) == [1, 2, 3]


def test_a_base_after_a_resume_from_the_store_does_not_read_from_it(folder, fast, monkeypatch):
    train(folder, [1], max_replay=2)
    (first,) = catalog(folder).parts
    with Trainer(folder, staging=fast) as trainer:
        trainer.resume()
        trainer.store(2)
        read, parts_read = LocalStore.read, []

        def noting(store, path, ranges):
            if store.root == str(folder) and path == f"parts/{first}":
                parts_read.append(path)
            return read(store, path, ranges)

        monkeypatch.setattr(LocalStore, "read", noting)
        stage(trainer, *range(3, 9))
        assert not parts_read
    assert 0 in [*replays(folder).values()][1:]
    assert_restores(folder, 8)
    assert parts_read, "The last step should have reused the first base's frozen tensor."


def test_a_wait_for_a_silent_store_ends_and_says_what_is_durable(folder, fast, link):
    with Trainer(folder, staging=fast, timeout=1) as trainer:
        trainer.store(1)
        link.answers.clear()
        stage(trainer, 2)
        with pytest.raises(wdcp.UnavailableError, match=r"Step 2 is not durable.* has step 1"):
            trainer.wait()
        link.answers.set()
    assert steps(folder) == [1, 2]


@no_warnings()
def test_the_snippet_on_staging_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(*snippets("docs/storage.md", "python"), {})

    assert capsys.readouterr().out.split()[::2] == ["100", "100"]
    assert wdcp.load("runs/slow")["weights"][0] == 100


def test_frozen_weights_go_up_once_though_the_store_was_down_at_first(folder, fast, link):
    state = {"frozen": np.random.default_rng(0).random(50_000), "weights": np.zeros(100)}
    link.down = True
    with wdcp.Checkpointer(folder, state, staging=fast, window=2, max_replay=2) as checkpoints:
        for step in range(20):
            state["weights"] += 1
            checkpoints.save(step).result()
            until(lambda: link.refused)
            link.down = step < 10
            if step in (10, 15):
                checkpoints.wait()

    assert sum(nbytes > 100_000 for nbytes in link.sizes) == 1
    assert_same(wdcp.load(folder), state)


def test_a_link_that_cannot_carry_every_delta_skips_to_the_newest_base(folder, fast, link):
    with Trainer(folder, staging=fast, max_replay=3) as trainer:
        trainer.store(1)
        link.down = True
        stage(trainer, *range(2, 12))
        staged, stored = catalog(*fast.iterdir()), catalog(folder)
        link.down = False

    def steps_sent(bytes_per_second):
        local = LocalParts(set(), set())
        sent = next_shipment(staged, stored, bytes_per_second, local, urgent=False)
        return [checkpoint.step for checkpoint in sent.checkpoints]

    assert steps_sent(1) == [9]
    assert steps_sent(1e12) == [*range(2, 12)]
