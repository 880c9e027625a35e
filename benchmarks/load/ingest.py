"""Times one large upload against its two upper bounds: a bare gRPC stream and a disk write."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import grpc

from benchmarks.servers import Server
from wdcp.format.names import PARTS, SaveId, part_name
from wdcp.format.part import LENGTH, Index, Summary
from wdcp.format.records import Hasher, digest_of, seal
from wdcp.repository import progress
from wdcp.repository.grpc.client import GrpcRepository
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb

_TURNS = 7
_PART = part_name(SaveId(0, "0" * 16, 1), 0, 0)


class Turn(NamedTuple):
    """Speeds in bytes per second."""

    stream: float
    write: float
    wdcp: float


def measure(store: Path, size: int) -> list[Turn]:
    blocks = _part(size)
    size = sum(map(len, blocks))

    def speed(action: Callable[[], object], written: Path | None = None) -> float:
        started = time.perf_counter()
        action()
        seconds = time.perf_counter() - started
        if written:
            if written.stat().st_size != size:
                raise AssertionError(f"{written} is not whole.")
            written.unlink()
        return size / seconds

    with (
        Server(store, "--memory", "0") as server,
        closing(GrpcRepository([server.address], "run")) as run,
        _bare_stream() as stream,
    ):
        bare, stored = store / "bare", store / "run" / PARTS / _PART
        turns = [
            Turn(
                speed(lambda: stream(pb.UploadRequest(data=block) for block in blocks)),
                speed(lambda: _write(bare, blocks), bare),
                speed(lambda: run.upload(_PART, blocks), stored),
            )
            for _ in range(1 + _TURNS)
        ]
    return turns[1:]  # The first one opens the connections.


def _part(size: int) -> list[bytes]:
    """Random bytes, followed by the index and summary of a valid part. Encoding is not timed."""
    body, index = os.urandom(size), seal(Index(None, 1, [], []))
    summary = seal(
        Summary(_PART, None, (), size, size, Hasher(body).digest(), len(index), digest_of(index))
    )
    return [*progress.slices(body), index + summary + LENGTH.pack(len(summary))]


def _write(path: Path, blocks: list[bytes]) -> None:
    with path.open("xb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _bare_stream() -> Iterator[Callable[[Iterator[pb.UploadRequest]], object]]:
    """The same messages, to a process with gRPC's defaults that throws them away."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_discard_uploads, args=(theirs,))
    process.start()
    theirs.close()
    try:
        with grpc.insecure_channel(ours.recv(), [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel.stream_unary("/Bare/Upload", pb.UploadRequest.SerializeToString)
    finally:
        process.kill()
        process.join()


def _discard_uploads(parent: Connection) -> None:
    def upload(requests: Iterator[pb.UploadRequest], _: object) -> bytes:
        return b"%d" % sum(1 for _ in requests)

    handler = grpc.stream_unary_rpc_method_handler(upload, pb.UploadRequest.FromString)
    service = grpc.method_handlers_generic_handler("Bare", {"Upload": handler})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(f"127.0.0.1:{port}")
    parent.poll(None)  # Until the parent has gone.
