"""SIGTERM lets calls finish, for a while."""

import os

import grpc

from tests.helpers import files
from tests.server.calls import PART, Paused, Watched, part, until, upload
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb


def refuses_new_calls(client):
    try:
        list(client.Head(pb.HeadRequest(run="run")))
    except grpc.RpcError:
        return True
    return False


def test_an_upload_in_flight_finishes_and_the_server_then_exits(tmp_path):
    with Watched(tmp_path, "--drain-timeout=300") as server:
        paused, idle = Paused(server.client(), upload(part())), server.client()
        server.reaches("active_uploads", 1)
        assert not refuses_new_calls(idle)
        server.process.terminate()
        until(lambda: refuses_new_calls(idle))

        paused.finish()
        assert server.process.wait(60) == 0
    assert files(tmp_path) == {f"run/parts/{PART}": part()}


def test_neither_a_stuck_client_nor_a_stuck_store_holds_the_exit(tmp_path):
    # Opening a pipe that nobody writes to never returns.
    (tmp_path / "hung/parts").mkdir(parents=True)
    os.mkfifo(tmp_path / "hung/parts" / PART)
    with Watched(tmp_path, "--drain-timeout=0.2", "--memory=0") as server:
        paused = Paused(server.client(), upload(part()))
        request = pb.ReadRequest(run="hung", part=PART, ranges=[pb.Range(size=1)])
        reading = server.client().Read(request)
        until(lambda: server.parts() and server.metric("received_bytes_total", rpc="Read"))
        server.process.terminate()

        assert server.process.wait(60) == 0
        assert grpc.StatusCode.OK not in (paused.call.code(), reading.code())
        assert server.parts() == []
