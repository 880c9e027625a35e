"""The server's main loop: trimming memory after calls, and draining on SIGTERM."""

import os
import subprocess
import sys

import grpc
import pytest

from tests.helpers import files
from tests.server.calls import PART, Paused, Watched, part, until, upload
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb

# Each turn of the main loop takes ten seconds on a fake clock, and the third makes a call.
COUNTING_TRIMS = """
import signal, types
from wdcp.repository.client import Run
from wdcp_server import interceptor, main, server

def sleep(_):
    global now
    now += 10
    if now == 30:
        Run.open(f"wdcp://{addresses[0]}/run").head()
    if now == 60:
        signal.raise_signal(signal.SIGTERM)

now, addresses, bind = 0, [], server._bind
server.time = interceptor.time = types.SimpleNamespace(sleep=sleep, monotonic=lambda: now + 100)
server._bind = lambda *given: addresses.append(bind(*given))
server.return_free_memory = lambda: print("trimmed at", now)
main.main()
"""


def test_memory_is_trimmed_after_a_call_and_not_while_idle(tmp_path):
    command = [sys.executable, "-c", COUNTING_TRIMS, "--store", tmp_path, "--listen", "127.0.0.1:0"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert output.splitlines()[1:] == ["trimmed at 30", "trimmed at 40"]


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


@pytest.mark.slow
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
