"""A server pushes each step to its followers, encoded once, and they cannot harm its trainers."""

import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import pytest
import torch

import wdcp
from benchmarks.follow.__main__ import main
from benchmarks.workloads import ADAMW, Recipe
from tests.cli.helpers import save_each
from tests.following.helpers import Trainer, cast, in_background
from tests.helpers import ROOT, assert_same, no_warnings, steps, tiny
from tests.repository.test_failure_detection import serving
from tests.server.calls import MIB, Watched, refusal, until
from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError
from wdcp.reader.following.loop import updates
from wdcp.reader.following.mirror import Mirror
from wdcp.reader.following.source import Request
from wdcp.repository.client import Run
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp_server.interceptor import Interceptor

pytestmark = pytest.mark.slow
BF16 = torch.bfloat16
# At this rate, many differences together are smaller than the weights.
GENTLE = Recipe(partial(ADAMW, lr=1e-5))


@pytest.fixture(scope="module")
def _watched(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("store"), "--max-calls=64", "--max-followers=8") as server:
        yield server


@pytest.fixture
def watched(_watched):
    yield _watched
    _watched.hang_up()
    _watched.reaches("active_followers", 0)


@pytest.fixture
def url(watched, request):
    return watched.url(request.node.originalname)


@pytest.fixture
def follow():
    """Starts followers of the model in bfloat16, and closes them in the end."""
    with ExitStack() as stack:
        yield lambda url, dtype=BF16: stack.enter_context(
            closing(wdcp.follow(url, only="model", dtype=dtype))
        )


def counter(server):
    """Return a function that tells by how much the pushes of each kind have grown since now."""

    def read():
        return {kind: server.metric("pushes_total", kind=kind) for kind in ("whole", "difference")}

    start = read()
    return lambda: {kind: count - start[kind] for kind, count in read().items()}


def news(client, run, cursor=""):
    return wire.news_from_replies(client.Follow(pb.FollowRequest(run=run, cursor=cursor)))


def large(seed=0):
    """A state that is larger than the network's buffers, even when it is compressed."""
    return {"model": {"w": torch.randn(4 * MIB, generator=torch.Generator().manual_seed(seed))}}


@no_warnings()
def test_a_step_is_encoded_once_for_all_that_want_the_same(watched, url, follow):
    with Trainer(url, max_replay=2) as trainer:
        trainer.advance()
        encoded, reads = counter(watched), watched.metric("calls_total", rpc="Read")
        followers = [(follow(url, dtype), dtype) for dtype in (BF16, BF16, BF16, torch.float16)]
        for followed, dtype in followers:
            trainer.check(next(followed), dtype=dtype)
        sent = watched.metric("sent_bytes_total", rpc="Follow")
        for _ in range(4):
            waiting = [(in_background(followed), dtype) for followed, dtype in followers]
            watched.reaches("active_followers", 4)
            trainer.advance()
            for item, dtype in waiting:
                trainer.check(item.result(), dtype=dtype)

    assert encoded() == {"whole": 2, "difference": 8}
    assert watched.metric("calls_total", rpc="Read") == reads
    weights = sum(2 * one.numel() for one in trainer.run.model.parameters())
    assert 0 < (watched.metric("sent_bytes_total", rpc="Follow") - sent) / 16 < weights / 2


@no_warnings()
def test_one_that_is_behind_gets_the_differences_or_else_the_whole(watched, url, follow):
    with Trainer(url, tiny(GENTLE)) as trainer:
        trainer.advance()
        quick, slow, slowest = (follow(url) for _ in range(3))
        for followed in (quick, slow, slowest):
            next(followed)
        encoded = counter(watched)
        for step in range(2, 12):
            trainer.advance()
            trainer.check(next(quick), dtype=BF16)
            if step == 4:
                trainer.check(next(slow), dtype=BF16)
        assert encoded() == {"whole": 0, "difference": 10}

        trainer.check(next(slowest), dtype=BF16)

    assert encoded() == {"whole": 1, "difference": 10}


@no_warnings()
def test_differences_lead_through_a_step_that_a_rollback_repeats(watched, url, follow):
    with Trainer(url, tiny(GENTLE)) as trainer:
        trainer.advance()
        quick, slow = follow(url), follow(url)
        next(slow)
        for _ in range(2):
            trainer.advance()
            next(quick)
    wdcp.rollback(url, 2)
    assert next(quick)[0].step == 2
    encoded = counter(watched)
    with Trainer(url, tiny(GENTLE)) as trainer:
        trainer.advance()

        trainer.check(next(slow), dtype=BF16)

    assert encoded() == {"whole": 0, "difference": 1}


def test_tensors_of_any_kind_may_come_go_and_change_shape(watched, url):
    live, frozen = {}, torch.randn(MIB + 5)
    states = [
        {"frozen": frozen, "a": torch.ones(3), "none": torch.ones(0, 2), "count": torch.tensor(1)},
        {"frozen": frozen, "a": torch.ones(4), "count": torch.tensor(-(2**40)), "note": "new"},
        {"frozen": frozen, "a": torch.ones(4, dtype=torch.complex128), "b": torch.ones(2) > 0},
        {"frozen": frozen, "a": torch.full([4], 1j, dtype=torch.complex128)},
        {"note": "no tensors"},
    ]
    with wdcp.Checkpointer(url, live) as checkpoints, closing(wdcp.follow(url)) as followed:
        for step, state in enumerate(states, 1):
            live.clear()
            live.update(state)
            checkpoints.save(step).result()
            sent = watched.metric("sent_bytes_total", rpc="Follow")

            assert_same(dict(next(followed)[1]), state)
            assert step == 1 or 0 < watched.metric("sent_bytes_total", rpc="Follow") - sent < 2000


@no_warnings()
def test_a_commit_that_bypasses_the_server_reaches_a_waiting_follower(watched, follow):
    with Trainer(f"{watched.store}/direct") as trainer:
        trainer.advance()
        next(followed := follow(watched.url("direct")))
        encoded, waiting = counter(watched), in_background(followed)
        watched.reaches("active_followers", 1)
        trainer.advance()

        trainer.check(waiting.result(), dtype=BF16)

    assert encoded() == {"whole": 0, "difference": 1}


def test_a_follower_whose_tensors_went_bad_gets_them_whole(watched, url, caplog):
    with Trainer(url) as trainer, closing(updates(url, Request(("model",)))) as followed:
        trainer.advance()
        _, words = next(iter(next(followed).arrays.values()))
        words[0] ^= 1
        encoded = counter(watched)
        trainer.advance()

        piece, words = next(iter(next(followed).arrays.values()))

    assert words.tobytes() == trainer.saved[2]["model"][piece.name[6:]].numpy().tobytes()
    assert f"the digest of {piece.name!r} does not match" in caplog.text
    assert encoded() == {"whole": 1, "difference": 1}


def test_a_script_may_end_without_closing_its_follower(url):
    with wdcp.Checkpointer(url, {"epoch": 3}) as checkpoints:
        checkpoints.save(1)
    # As when torch is loaded, this keeps the follower alive until after gRPC's modules are cleared.
    script = f"""if True:
        import threading, wdcp
        threading.kept = wdcp.follow({url!r})
        print(next(threading.kept)[1])
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """

    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)

    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "{'epoch': 3}\n", "")


def test_a_damaged_push_is_refused(watched, url):
    save_each(url, {"w": torch.randn(1000)})
    with Run.open(url) as run:
        (push,) = run.follow((), None, 0, "").pushes
    flipped = bytearray(push.data)
    flipped[500] ^= 1

    with Workers() as workers:
        mirror = Mirror(workers)
        for wrong in ({"data": flipped}, {"data": push.data[:-1]}, {"header": push.header[1:]}):
            with pytest.raises(DamagedError):
                mirror.apply(replace(push, **wrong))
            assert not mirror.update
        mirror.apply(push)
        assert mirror.update.record.step == 1


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dtype": "int8"}, "UsageError: dtype must be"),
        ({"rank": 1}, "UsageError: Step 1 has ranks 0 to 0"),
        ({"only": ["nothing"]}, "MismatchError: Step 1 has no entry 'nothing'"),
        ({"only": ["w" * 100] * 1000}, "LimitError: The server does not push for so long a list"),
    ],
)
def test_a_bad_request_is_refused(watched, fields, expected):
    if not steps(watched.url("asked")):
        save_each(watched.url("asked"), {"w": torch.ones(2)})

    found = refusal(lambda: watched.client().Follow(pb.FollowRequest(run="asked", **fields)))

    assert found.startswith(expected)


def test_followers_have_slots_of_their_own_and_one_client_gets_half(watched):
    save_each(watched.url("slots"), large())
    greedy, request = watched.client(), pb.FollowRequest(run="slots")
    stuck = [greedy.Follow(request) for _ in range(4)]
    watched.reaches("active_followers", 4)

    assert "followers' calls are under way" in refusal(lambda: greedy.Follow(request))
    watched.reaches("active_calls", 0)
    assert news(watched.client(), "slots").pushes
    assert all(call.is_active() for call in stuck)


def test_a_frozen_follower_holds_one_push_and_delays_no_save(tmp_path, follow):
    with Watched(tmp_path) as server:
        url, state, held = server.url("run"), large(), []
        with wdcp.Checkpointer(url, state) as checkpoints:
            checkpoints.save(1).result()
            frozen = server.client().Follow(pb.FollowRequest(run="run", only=["model"]))
            next(frozen)
            followed = follow(url, None)
            for step in range(2, 7):
                state |= large(step)
                checkpoints.save(step).result()
                assert_same(dict(next(followed)[1]), state)
                server.reaches("active_followers", 1)
                held.append(server.metric("feed_bytes"))
        assert max(held[1:]) < min(held[1:]) + MIB


def test_a_stopped_follower_does_not_hold_up_the_servers_exit(tmp_path):
    with Watched(tmp_path, "--drain-timeout=1h") as server, ExitStack() as stack:
        url, state = server.url("run"), {"model": {"w": torch.randn(8 * MIB)}}
        checkpoints = stack.enter_context(wdcp.Checkpointer(url, state))
        checkpoints.save(1).result()
        command = [sys.executable, "-m", "benchmarks.follow.follower", url, "decode"]
        follower = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT))
        stack.callback(follower.kill)
        assert follower.stdout.readline() == b"1\n"
        until(lambda: server.metric("calls_total", rpc="Follow"))
        server.reaches("active_followers", 1)
        state["model"]["w"].normal_()
        checkpoints.save(2).result()
        # The step is larger than the sockets' buffers, so the server blocks in sending it.
        follower.send_signal(signal.SIGSTOP)
        checkpoints.close()
        # On a busy machine, the follower may have been stopped between two calls.
        until(lambda: server.metric("pushes_total") == 2 or not server.metric("active_followers"))

        server.process.terminate()

        assert server.process.wait(60) == 0


@no_warnings()
def test_a_follower_outlasts_the_idle_timeout_and_sees_staged_steps_once_durable(tmp_path, follow):
    flags = "--idle-timeout=1", "--staging", str(tmp_path / "fast")
    with Watched(tmp_path / "store", *flags) as server, Trainer(server.url("run")) as trainer:
        trainer.advance()
        trainer.checkpoints.wait()
        next(followed := follow(server.url("run")))
        waiting = in_background(followed)
        # The second call is the one that waited in vain.
        until(lambda: server.metric("calls_total", rpc="Follow") >= 2)
        trainer.advance()

        trainer.check(waiting.result(), dtype=BF16)

        assert steps(f"{server.store}/run") == [1, 2]
        assert server.metric("pushes_total", kind="difference") == 1
        assert not server.metric("calls_total", rpc="Follow", outcome="idle")


def test_the_cache_takes_memory_back_and_the_follower_replays(tmp_path, follow, caplog):
    with Watched(tmp_path, "--memory=84MiB") as server:
        state = large()
        with wdcp.Checkpointer(server.url("run"), state) as checkpoints:
            checkpoints.save(1).result()
            next(followed := follow(server.url("run")))
            assert server.metric("feed_bytes") > 32 * MIB

            for other in ("second", "third"):
                save_each(server.url(other), large())
            server.reaches("feed_bytes", 0)
            assert server.metric("replica_bytes") >= 48 * MIB
            state |= large(1)
            checkpoints.save(2).result()

            assert_same(next(followed)[1]["model"], cast(state["model"], BF16))
        assert "--memory has no room" in caplog.text


@no_warnings()
def test_a_server_without_the_rpc_is_followed_by_replay(tmp_path, follow, monkeypatch):
    intercept, refused = Interceptor.intercept_service, []

    def as_released(self, continuation, details):
        if details.method.endswith("/Follow"):
            return refused.append(details)
        return intercept(self, continuation, details)

    monkeypatch.setattr(Interceptor, "intercept_service", as_released)
    with serving(tmp_path) as url, Trainer(url) as trainer:
        followed = follow(url)
        for _ in range(3):
            trainer.advance()
            trainer.check(next(followed), dtype=BF16)

    assert len(refused) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_benchmark_runs(tmp_path, capsys):
    main(["--tiny", "--followers=2", "--steps=1", "--saves=1", f"--folder={tmp_path}"])

    printed = capsys.readouterr().out
    assert "0.0006" in printed
    assert printed.count("each live follower got 1 to 1 of the steps") == 4
