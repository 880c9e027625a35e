"""The server's cache: checking deltas, compacting them into bases, and serving without replay."""

import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import wdcp
from benchmarks.servers import Server
from benchmarks.workloads import Training
from tests.helpers import assert_same, catalog, files, replays, saved_form, verified
from wdcp.codec import chunks
from wdcp.errors import BaseRequiredError
from wdcp.history import plan
from wdcp.repository.client import Run
from wdcp.repository.grpc.client import GrpcRepository
from wdcp.sizes import parse_size


def drifting(size=200_000):
    return {"weights": np.random.default_rng(0).integers(0, 1 << 31, size, dtype=np.int32)}


def drift(checkpoints, state, total):
    for _ in checkpoints.steps(total):
        state["weights"] += 1


def sends_only_one_base(checkpoints):
    return checkpoints.stats.sent_bytes < 1.5 * checkpoints.stats.state_bytes


def load_counting_decodes(url):
    with mock.patch.object(chunks, "decode", side_effect=chunks.decode) as decode:
        return wdcp.load(url), decode.call_count


@pytest.mark.slow
def test_the_trainer_sends_only_deltas_and_the_server_stores_bases(server):
    run, url = Training("amp-clip", layers=1), server.url("compacted")
    for _ in range(20):
        run.step()
    with wdcp.Checkpointer(url, run.state, max_replay=2, keep_every=8) as checkpoints:
        checkpoints.save(0).result()
        first = checkpoints.stats.sent_bytes
        for _ in checkpoints.steps(9):
            run.step()

    assert list(replays(url).values()) == [0, 1, 2, 0, 1, 2, 0, 1, 0, 1]
    assert 9 * checkpoints.stats.state_bytes / (checkpoints.stats.sent_bytes - first) > 8
    assert not verified(url).damaged
    assert_same(wdcp.load(f"{server.store}/compacted"), saved_form(run.state))


def test_the_newest_step_is_served_without_replay_and_older_ones_with_it(server):
    state, url = drifting(), server.url("newest")
    with wdcp.Checkpointer(url, state) as checkpoints:
        drift(checkpoints, state, 5)

    restored, decodes = load_counting_decodes(url)
    assert_same(restored, state)
    assert decodes == 0
    assert_same(wdcp.load(url, 4)["weights"], state["weights"] - 1)
    wdcp.rollback(url, 3)
    assert_same(wdcp.load(url)["weights"], state["weights"] - 2)


def test_a_reader_replays_if_the_next_save_has_overwritten_the_cache(server):
    state, url = drifting(), server.url("overtaken")
    with wdcp.Checkpointer(url, state) as checkpoints:
        drift(checkpoints, state, 2)
    read = GrpcRepository.read_decoded

    with mock.patch.object(GrpcRepository, "read_decoded", lambda *given: read(*given)[::-1]):
        restored, decodes = load_counting_decodes(url)
    assert_same(restored, state)
    assert decodes > 0


def test_an_upload_that_no_commit_names_is_never_served(server):
    state, url = drifting(), server.url("uncommitted")
    with wdcp.Checkpointer(url, state) as checkpoints:
        drift(checkpoints, state, 2)
        state["weights"] += 1
        with mock.patch.object(GrpcRepository, "commit", side_effect=wdcp.StorageError("cut")):
            checkpoints.save(3)
            with pytest.raises(wdcp.StorageError, match="cut"):
                checkpoints.wait()

    assert_same(wdcp.load(url)["weights"], state["weights"] - 1)


def test_a_delta_that_decodes_wrongly_is_refused_and_a_base_is_sent(server, caplog):
    state, url, encode = drifting(), server.url("wrong"), chunks.encode
    with caplog.at_level(logging.INFO, "wdcp"), wdcp.Checkpointer(url, state) as checkpoints:
        drift(checkpoints, state, 1)
        with mock.patch.object(chunks, "encode", lambda recipe, _, new: encode(recipe, new, new)):
            drift(checkpoints, state, 2)

    assert "decodes to the wrong bits" in caplog.text
    assert replays(url) == {1: 0, 2: 0}
    assert len(list(Path(server.store, "wrong/parts").iterdir())) == 2
    assert_same(wdcp.load(f"{server.store}/wrong"), state)


@pytest.mark.slow
def test_a_server_that_restarts_just_before_a_compaction_gets_a_base_and_compacts_again(tmp_path):
    state = drifting() | {"frozen": np.random.default_rng(1).random(200_000)}
    with Server(tmp_path) as server:
        with wdcp.Checkpointer(server.url("run"), state, max_replay=1) as checkpoints:
            drift(checkpoints, state, 4)
            server.kill()
            server.start()
            drift(checkpoints, state, 5)
            sent = checkpoints.stats.sent_bytes
            drift(checkpoints, state, 9)
        assert list(replays(server.url("run")).values()) == [0, 1, 0, 1, 0, 1, 0, 1, 0]

    assert checkpoints.stats.sent_bytes - sent < state["weights"].nbytes / 2
    assert sum(len(data) > 1.5 * state["weights"].nbytes for data in files(tmp_path).values()) == 1
    assert not verified(tmp_path / "run").damaged
    assert_same(wdcp.load(tmp_path / "run"), state)


def test_a_compaction_with_nothing_cached_is_refused_before_the_part_is_made(on_disk):
    with Run.open(on_disk.url) as run, pytest.raises(BaseRequiredError, match="no cached state"):
        run.upload(lambda: pytest.fail("The part was made."), compact=True)


def test_a_compaction_does_not_point_into_a_rotten_part(server):
    state = drifting() | {"frozen": np.random.default_rng(1).random(200_000)}
    folder = Path(server.store, "rotten")
    with wdcp.Checkpointer(server.url("rotten"), state, max_replay=1) as checkpoints:
        drift(checkpoints, state, 2)
        first = folder / "parts" / catalog(folder).timeline[0].parts[0]
        with first.open("r+b") as file:
            file.seek(first.stat().st_size // 2)
            file.write(b"rotten")
        drift(checkpoints, state, 3)

    held = catalog(folder)
    assert first.name not in plan.needed_parts(held, held.timeline[-1:])
    assert_same(wdcp.load(folder), state)


@pytest.mark.slow
def test_runs_beyond_the_memory_budget_work_without_the_cache(tmp_path):
    with Server(tmp_path, "--memory", "2MB") as server:
        compacted = {}
        # The second finds the budget taken, and the third would never fit.
        for name, size in {"first": 200_000, "second": 200_000, "large": 900_000}.items():
            state = drifting(size)
            with wdcp.Checkpointer(server.url(name), state, max_replay=1) as checkpoints:
                drift(checkpoints, state, 5)
            compacted[name] = sends_only_one_base(checkpoints)
            assert list(replays(server.url(name)).values()) == [0, 1, 0, 1, 0]
            assert_same(wdcp.load(server.url(name)), state)

    assert compacted == {"first": True, "second": False, "large": False}


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("8GiB", 8 << 30), ("1.5 gb", 1_500_000_000), ("512Mi", 512 << 20)]
)
def test_memory_sizes_are_read_as_people_write_them(text, size):
    assert parse_size("--memory", text) == size


def test_a_memory_size_that_is_not_one_is_refused():
    with pytest.raises(wdcp.UsageError, match="--memory takes a size"):
        parse_size("--memory", "lots")
