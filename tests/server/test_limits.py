"""Each limit holds, says so, and leaves room for clients that behave."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import wdcp
from tests.cli.helpers import printed
from tests.helpers import assert_same, catalog, steps, verified
from tests.repository.runs import Intercepted, assert_restores, train
from tests.server.calls import MIB, PART, Paused, Watched, part, refusal, until, upload
from wdcp.errors import LimitError, UnavailableError
from wdcp.format.part import Index
from wdcp.format.records import seal
from wdcp.repository.client import Run
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import open_store
from wdcp_server.interceptor import MAX_PUBLIC_CALLS
from wdcp_server.limits.quota import QuotaRepository
from wdcp_server.limits.semaphore import FairSemaphore


@pytest.fixture(scope="module")
def _small(tmp_path_factory):
    flags = "--max-calls=8", "--max-uploads=2", "--memory=16MiB", "--max-run-size=100MB"
    with Watched(tmp_path_factory.mktemp("store"), *flags) as server:
        yield server


@pytest.fixture
def small(_small):
    yield _small
    _small.hang_up()
    _small.reaches("active_calls", 0)


def with_quota(store, max_bytes):
    return QuotaRepository(StoreBackedRepository(store), store, max_bytes)


def endless_read(client, run):
    """It asks for far more than the network holds, and reads none of it."""
    ranges = [pb.Range(offset=0, size=MIB)] * 10_000
    return client.Read(pb.ReadRequest(run=run, part=PART, ranges=ranges))


@pytest.mark.slow
def test_a_client_with_stuck_calls_gets_half_and_others_go_on(small):
    greedy = small.client()
    greedy.Upload(iter(upload(part(MIB), "read")))
    small.reaches("active_calls", 0)
    stuck = [endless_read(greedy, "read") for _ in range(4)]
    small.reaches("active_calls", 4)

    said = refusal(lambda: greedy.Head(pb.HeadRequest(run="read")))
    assert "UnavailableError: The server is busy: 4 of its 8 calls" in said
    train(small.url("beside-reads"), [1, 2])
    assert_restores(small.url("beside-reads"), 2)
    assert not any(call.done() for call in stuck)
    assert small.metric("sent_bytes_total", rpc="Read") < 4 * 8 * MIB


def test_a_client_with_stuck_uploads_gets_half_and_others_go_on(small):
    greedy = small.client()
    stuck = [Paused(greedy, upload(part(), f"stuck-{at}")) for at in range(2)]
    until(lambda: small.metric("active_calls") == 2 or any(one.call.done() for one in stuck))
    small.reaches("active_uploads", 1)

    train(small.url("beside-uploads"), [1, 2])
    assert_restores(small.url("beside-uploads"), 2)
    assert small.metric("active_uploads") == 1
    assert not all(one.call.done() for one in stuck)


@pytest.mark.slow
def test_a_trainer_that_meets_a_busy_server_is_slowed_and_then_succeeds(small, caplog):
    stuck = [Paused(small.client(), upload(part(), f"busy-{at}")) for at in range(2)]
    small.reaches("active_uploads", 2)
    state = {"weights": np.arange(1000)}
    with wdcp.Checkpointer(small.url("patient"), state) as checkpoints:
        saved = checkpoints.save(1)
        until(lambda: "The server is busy: 2 of its 2 uploads" in caplog.text)
        assert not saved.done()
        stuck[0].finish()

    assert_same(wdcp.load(small.url("patient")), state)


def test_calls_without_a_token_take_no_permit_from_trainers(small):
    health = health_pb2_grpc.HealthStub(small.channel())
    watches = [health.Watch(health_pb2.HealthCheckRequest()) for _ in range(MAX_PUBLIC_CALLS // 2)]
    for watch in watches:
        next(watch)

    assert "busy" in refusal(lambda: health.Watch(health_pb2.HealthCheckRequest()))
    assert small.metric("active_calls") == 0


def test_the_queue_for_a_permit_is_no_longer_than_the_number_of_permits():
    semaphore, leave = FairSemaphore(1, "uploads", wait_seconds=300), threading.Event()

    def take(client):
        with semaphore.acquire(client):
            leave.wait()

    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        stack.callback(leave.set)
        stack.enter_context(semaphore.acquire("first"))
        later = [threads.submit(take, client) for client in ("second", "third")]
        until(lambda: any(one.done() for one in later))
    assert {type(one.exception()) for one in later} == {UnavailableError, type(None)}


def test_an_upload_beyond_the_budget_goes_to_disk_and_gives_its_room_back(small):
    reserved, data = small.metric("replica_bytes"), part(24 * MIB)
    goal = small.metric("received_bytes_total") + len(data)
    paused = Paused(small.client(), upload(data, "large"))
    until(lambda: small.metric("received_bytes_total") >= goal)

    assert small.metric("replica_bytes") == reserved
    assert not paused.finish().replicated
    assert open_store(small.store).read(f"large/parts/{PART}", [(0, 25 * MIB)]) == data


def test_a_stuck_upload_takes_the_room_of_what_it_sent_and_not_of_what_it_claims(small):
    reserved = small.metric("replica_bytes")
    Paused(small.client(), upload(part(), "boasting", state_bytes=8 * MIB))
    until(lambda: small.metric("replica_bytes") > reserved)

    assert small.metric("replica_bytes") < reserved + 2000


def test_the_plain_values_of_cached_states_count_against_the_budget(tmp_path):
    data = part(index=seal(Index(["list", *[["list"]] * 15_000], 1 << 18, [], [])))
    with Watched(tmp_path, "--memory=16MiB") as server:
        client = server.client()
        kept = [client.Upload(iter(upload(data, f"run-{at}"))).replicated for at in range(4)]
    assert kept == [True, True, False, False]


@pytest.mark.slow
def test_a_client_that_stops_sending_or_reading_is_cut_off(tmp_path):
    with Watched(tmp_path, "--idle-timeout=1", "--memory=0") as server:
        (tmp_path / "read/parts").mkdir(parents=True)
        (tmp_path / "read/parts" / PART).write_bytes(part(MIB))
        paused, ended = Paused(server.client(), upload(part())), threading.Event()
        reading = endless_read(server.client(), "read")
        silent = server.channel().stream_stream("/wdcp.v1.Checkpoints/Head")(iter(ended.wait, True))
        try:
            for rpc in ("Upload", "Read", "Head"):
                server.reaches("calls_total", 1, rpc=rpc, outcome="idle")
        finally:
            ended.set()

        server.reaches("active_calls", 0)
        assert server.parts() == []
        assert paused.call.code() == silent.code() == grpc.StatusCode.CANCELLED
        assert refusal(lambda: reading).startswith("CANCELLED")


@pytest.mark.slow
def test_a_full_run_keeps_its_steps_and_saves_again_once_some_are_unpinned(tmp_path):
    noise, state = np.random.default_rng(0), {}

    def save(url, step, **options):
        with wdcp.Checkpointer(url, state, window=1, keep_older=0, **options) as checkpoints:
            checkpoints.resume()
            state["weights"] = noise.integers(256, size=100_000, dtype=np.uint8)
            checkpoints.save(step)

    state["weights"] = np.zeros(100_000, np.uint8)
    with Watched(tmp_path, "--max-run-size=350kB") as server:
        url = server.url("run")
        for step in (1, 2, 3):
            save(url, step, keep_every=1)
        parts = server.parts()
        with pytest.raises(LimitError, match=r"350,000 bytes.*Unpin.*--max-run-size"):
            save(url, 4)
        assert (steps(url), server.parts()) == ([1, 2, 3], parts)
        save(server.url("another"), 1)

        with Run.open(url) as run:
            run.pin(2, pinned=False)
        save(url, 4)
        assert steps(url) == [1, 3, 4]
        assert not verified(url).damaged


def test_a_run_that_unfinished_saves_have_filled_is_told_the_way_out(tmp_path):
    train(tmp_path, [1])
    kept = sum(one.size for one in catalog(tmp_path).parts.values())
    run = with_quota(open_store(str(tmp_path)), kept + 100)
    killed, restarted = (f"1-{writer * 16}-1-r0-a0.part" for writer in "ab")
    run.upload(killed, [bytes(60)])
    run.sweep(dry_run=False)

    with pytest.raises(LimitError, match="`wdcp gc URL` deletes what crashes left"):
        run.upload(restarted, [bytes(60)])
    assert "--drop-uncommitted" in printed("gc", tmp_path)
    printed("gc", tmp_path, "--drop-uncommitted")
    run.upload(restarted.replace("1-", "2-", 1), [bytes(60)])
    assert_restores(tmp_path, 1)


def test_uploads_under_way_count_towards_a_run_once(tmp_path):
    others = iter([(PART.replace("-r0", "-r1"), 40), (PART.replace("-r0", "-r2"), 1)])
    outcomes = []

    def others_arrive_just_after_the_first(name, path, proceed):
        result = proceed()
        if name == "stream" and path.endswith(PART):
            for other, size in others:
                try:
                    run.upload(other, [bytes(size)])
                    outcomes.append(True)
                except LimitError:
                    outcomes.append(False)
        return result

    store = Intercepted(open_store(str(tmp_path)), others_arrive_just_after_the_first)
    run = with_quota(store, 100)
    run.upload(PART, [bytes(60)])
    assert outcomes == [True, False]
