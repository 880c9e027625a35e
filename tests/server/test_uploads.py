"""An upload that is not a whole part leaves the server up, with its store and memory as before."""

import re
import sys
from contextlib import suppress

import grpc
import numpy as np
import pytest
import zstandard

import wdcp
from benchmarks.memory import memory
from tests.helpers import assert_same, files
from tests.repository.runs import assert_restores, train
from tests.server.calls import MIB, PART, Paused, Watched, part, refusal, until, upload
from wdcp.format.part import LENGTH, Bundle, Index, Piece
from wdcp.format.records import Hasher, seal
from wdcp.repository.client import Run
from wdcp.repository.grpc import client as remote
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.progress import PIECE_BYTES

BUDGET = 256 * MIB
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def started(folders, budget):
    with Watched(folders.mktemp("store"), f"--memory={budget}", "--max-upload-size=40MiB") as one:
        train(one.url("run"), [1, 2])
        yield one


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    yield from started(tmp_path_factory, BUDGET)


@pytest.fixture(scope="module")
def no_cache(tmp_path_factory):
    yield from started(tmp_path_factory, 0)


@pytest.fixture(params=["shared", "no_cache"])
def unharmed(request):
    """A server whose store, and whose share of --memory in use, the test must leave alone."""
    server = request.getfixturevalue(request.param)
    stored, reserved = files(server.store), server.metric("replica_bytes")
    yield server
    server.hang_up()
    server.reaches("active_calls", 0)
    assert files(server.store) == stored
    assert server.metric("replica_bytes") <= reserved
    assert_restores(server.url("run"), 1, 2)


def expanding(size):
    """A record of a few kilobytes: a list of this many empty lists."""
    packer = zstandard.ZstdCompressor().compressobj(5 + size)
    sealed = b"wdcp\x01" + packer.compress(b"\xdd" + size.to_bytes(4, "big"))
    sealed += b"".join(packer.compress(b"\x90" * MIB) for _ in range(size // MIB)) + packer.flush()
    return sealed + Hasher(sealed).digest()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


START, DATA, END = upload(part())
BAD = {
    "no message": (list, "before its request"),
    "no start": (lambda: [DATA, END], "must begin with `start`"),
    "end first": (lambda: [END, START, DATA], "must begin with `start`"),
    "two starts": (lambda: [START, DATA, START, END], "may follow"),
    "end too soon": (lambda: [START, END, DATA], "garbled"),
    "no end": (lambda: [START, DATA], "broken off"),
    "data twice": (lambda: [START, DATA, DATA, END], "garbled"),
    "data swapped": (
        lambda: [upload(part(2 * PIECE_BYTES))[at] for at in (0, 2, 1, 3, 4)],
        "garbled",
    ),
    "empty message": (lambda: [START, pb.UploadRequest(), DATA, END], "never empty"),
    "no bytes": (lambda: upload(b""), "cut short"),
    "noise": (lambda: upload(part()[:900]), "not a wdcp part"),
    "another part": (lambda: upload(part(name=PART.replace("-a0", "-a1"))), "another file"),
    "wrong chunks": (lambda: upload(flipped(part(3 * MIB), 5)), "its chunks are not"),
    "wrong index": (lambda: upload(flipped(part(), 1020)), "its index is not"),
    "huge index": (lambda: upload(part(index=expanding(256 * MIB))), "impossible size"),
    "huge summary": (
        lambda: upload((summary := expanding(64 * MIB)) + LENGTH.pack(len(summary))),
        "impossible length",
    ),
    "huge message": (lambda: [START, pb.UploadRequest(data=bytes(5 * MIB)), END], "larger than"),
    "huge upload": (lambda: upload(bytes(41 * MIB)), "LimitError.*--max-upload-size"),
}


def test_bad_uploads_are_refused_with_their_cause(unharmed):
    client = unharmed.client()
    for name, (requests, cause) in BAD.items():
        said = refusal(lambda requests=requests: client.Upload(iter(requests())))
        assert re.search(cause, said), name
    bare = unharmed.channel().stream_unary("/wdcp.v1.Checkpoints/Upload")
    assert "not a request for Upload" in refusal(lambda: bare(iter([b"\xff\xff"])))


def test_the_upload_that_those_are_made_from_is_taken_even_in_tiny_messages(shared):
    start, data, end = upload(part(5000), "tiny")
    tiny = [pb.UploadRequest(data=data.data[at : at + 7]) for at in range(0, len(data.data), 7)]

    assert shared.client().Upload(iter([start, *tiny, end])).replicated
    assert files(f"{shared.store}/tiny") == {f"parts/{PART}": part(5000)}


@on_linux
@pytest.mark.slow
def test_refused_and_abandoned_uploads_leave_memory_level(unharmed):
    pid, requests = unharmed.process.pid, upload(bytes(32 * MIB), "other", state_bytes=MIB)
    before = memory("VmRSS", pid)
    for leave in (Paused.finish, lambda one: one.call.cancel(), lambda _: unharmed.hang_up()) * 2:
        goal = unharmed.metric("received_bytes_total") + 32 * MIB
        paused = Paused(unharmed.client(), requests)
        until(lambda goal=goal: unharmed.metric("received_bytes_total") >= goal)
        with suppress(grpc.RpcError):
            leave(paused)
        unharmed.reaches("active_calls", 0)
        until(lambda: memory("VmRSS", pid) < before + 16 * MIB)


def test_the_cache_refuses_an_index_that_makes_no_sense(shared):
    chunkless = Bundle((Piece("x", "uint8", (1 << 50,)),), [])
    for index in (expanding(MIB), seal(Index(["dict"], 1 << 18, [], [chunkless]))):
        requests = upload(part(index=index), "senseless")
        said = refusal(lambda requests=requests: shared.client().Upload(iter(requests)))
        assert "cannot decode it" in said
    assert shared.parts("senseless") == []


@on_linux
def test_an_index_that_is_allowed_but_outgrows_the_budget_is_never_opened(shared):
    peak = memory("VmHWM", shared.process.pid)
    reply = shared.client().Upload(iter(upload(part(index=expanding(100 * MIB)), "unopened")))

    assert not reply.replicated
    assert memory("VmHWM", shared.process.pid) < peak + 50 * MIB


def test_an_upload_whose_source_fails_stores_nothing(shared):
    run = "failing"

    def blocks():
        yield b"x" * 1000
        until(lambda: shared.parts(run))
        raise MemoryError

    repository = remote.GrpcRepository([shared.address], run)
    with pytest.raises(MemoryError):
        repository.upload(PART, blocks())
    repository.close()
    assert shared.parts(run) == []


@pytest.mark.parametrize("fault", ["flipped", "dropped", "unended"])
def test_a_garbled_upload_stores_nothing_and_is_sent_again(shared, monkeypatch, caplog, fault):
    run, url = fault, shared.url(fault)
    real, garbled = remote._upload_requests, []

    def requests(opening, blocks):
        start, first, *rest, end = real(opening, blocks)
        if garbled:
            return [start, first, *rest, end]
        garbled.append(opening.part)
        flipped = pb.UploadRequest(data=bytes([first.data[0] ^ 1]) + first.data[1:])
        return {
            "flipped": [start, flipped, *rest, end],
            "dropped": [start, *rest, end],
            "unended": [start, first, *rest],
        }[fault]

    monkeypatch.setattr(remote, "_upload_requests", requests)
    # The sweep after a commit would hide a part that should never have been stored.
    commit, before_commit = Run.commit, []
    monkeypatch.setattr(
        Run, "commit", lambda *given: before_commit.extend(shared.parts(run)) or commit(*given)
    )
    state = {"weights": np.arange(1000)}
    with wdcp.Checkpointer(url, state, timeout=60) as checkpoints:
        checkpoints.save(1)

    assert ("broken off" if fault == "unended" else "garbled") in caplog.text
    assert before_commit == [garbled[0].replace("-a0", "-a1")]
    assert_same(wdcp.load(url), state)
