"""An upload that does not arrive whole leaves nothing on the server."""

import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import wdcp
from tests.helpers import assert_same
from wdcp.repository import remote
from wdcp.repository.run import Run
from wdcp.repository.stubs import checkpoints_pb2 as pb
from wdcp.repository.stubs.checkpoints_pb2_grpc import CheckpointsStub

PART = "0-0123456789abcdef-1-r0-a0.part"


def parts(server):
    return [path.name for path in Path(server.store).glob("run/parts/*")]


def until(condition):
    while not condition():
        time.sleep(0.01)


def test_an_upload_cancelled_halfway_stores_nothing(own_server):
    def requests():
        yield from list(
            remote._upload_requests(pb.UploadStart(run="run", part=PART), [b"x" * 1000])
        )[:-1]
        until(lambda: cancelled)

    cancelled = False
    with grpc.insecure_channel(own_server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = CheckpointsStub(channel).Upload.future(requests())
        until(lambda: parts(own_server))
        cancelled = call.cancel()

    assert cancelled
    until(lambda: not parts(own_server))


def test_an_upload_whose_source_fails_stores_nothing(own_server):
    def blocks():
        yield b"x" * 1000
        until(lambda: parts(own_server))
        raise MemoryError

    repository = remote.RemoteRepository([own_server.address], "run")
    with pytest.raises(MemoryError):
        repository.upload(PART, blocks())
    repository.close()
    assert parts(own_server) == []


@pytest.mark.parametrize("fault", ["flipped", "dropped", "unended"])
def test_a_garbled_upload_stores_nothing_and_is_sent_again(own_server, monkeypatch, caplog, fault):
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
        Run, "commit", lambda *given: before_commit.extend(parts(own_server)) or commit(*given)
    )
    state = {"weights": np.arange(1000)}
    with wdcp.Checkpointer(own_server.url("run"), state, timeout=60) as checkpoints:
        checkpoints.save(1)

    assert ("broken off" if fault == "unended" else "garbled") in caplog.text
    assert before_commit == [garbled[0].replace("-a0", "-a1")]
    assert_same(wdcp.load(own_server.url("run")), state)
