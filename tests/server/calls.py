"""Calls that the real client would never make, and ways to watch what a server does with them."""

import queue
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

from benchmarks.servers import Server
from tests.repository.runs import part_bytes
from wdcp.format.part import Index
from wdcp.format.records import seal
from wdcp.repository.grpc import client as remote
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.grpc.stubs.checkpoints_pb2_grpc import CheckpointsStub

SAVE = "0-0123456789abcdef-1"
PART = f"{SAVE}-r0-a0.part"
MIB = 1 << 20


class Watched(Server):
    def __init__(self, store, *flags):
        self._channels = []
        super().__init__(store, "--metrics", "127.0.0.1:0", *flags)

    def channel(self):
        """Each has its own connection, which makes it a client of its own."""
        options = {
            "grpc.enable_http_proxy": 0,
            "grpc.use_local_subchannel_pool": 1,
            "grpc.http2.bdp_probe": 0,
        }
        self._channels.append(grpc.insecure_channel(self.address, list(options.items())))
        return self._channels[-1]

    def client(self):
        return CheckpointsStub(self.channel())

    def reaches(self, name, value, **labels):
        until(lambda: self.metric(name, **labels) == value)

    def parts(self, run="run"):
        return sorted(path.name for path in Path(self.store, run).glob("parts/*"))

    def hang_up(self):
        while self._channels:
            self._channels.pop().close()

    def __exit__(self, *_):
        self.hang_up()
        self.kill()


class Paused:
    """An upload that has sent all but its end."""

    def __init__(self, client, requests):
        *first, self._end = requests
        self._queue = queue.SimpleQueue()
        for request in first:
            self._queue.put(request)
        self.call = client.Upload.future(iter(self._queue.get, None))
        self.call.add_done_callback(lambda _: self._queue.put(None))

    def finish(self):
        self._queue.put(self._end)
        self._queue.put(None)
        return self.call.result()


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


def part(size=1000, name=PART, index=None, **claims):
    index = index or seal(Index(["dict"], 1 << 18, [], []))
    return part_bytes(name, np.random.default_rng(0).bytes(size), index, **claims)


def upload(data, run="run", name=PART, **offer):
    """The messages that upload these bytes."""
    start = pb.UploadStart(run=run, part=name, offer=pb.Offer(**offer))
    return list(remote._upload_requests(start, [data]))


def refusal(call):
    """The name of the error, or the status if it has none, and the sentence."""
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    error = caught.value
    kind = dict(error.trailing_metadata() or ()).get(wire.ERROR_KEY, error.code().name)
    return f"{kind}: {error.details()}"
