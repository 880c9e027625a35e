"""Slow is not dead, hung is not slow, and a lasting failure is not an outage."""

import errno
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import fsspec
import grpc
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import wdcp
from benchmarks.slow_link import SlowLink
from tests.repository.runs import Trainer, train
from tests.server.calls import PART, part
from wdcp.reader.decoded_state import DecodedState
from wdcp.repository import progress
from wdcp.repository.client import Run
from wdcp.repository.grpc.stubs.checkpoints_pb2_grpc import add_CheckpointsServicer_to_server
from wdcp.repository.retry import Retrier
from wdcp.repository.stores import open_store
from wdcp.repository.stores.local import LocalStore
from wdcp.repository.url import open_repository
from wdcp_server.cache.pool import CachePool
from wdcp_server.feeds import Feeds
from wdcp_server.interceptor import Interceptor
from wdcp_server.metrics import Metrics
from wdcp_server.service import Service

# Slow calls take longer than this in all, and show progress several times within it.
TIMEOUT, SLOW_SECONDS = 4, 5


@contextmanager
def serving(root):
    """A server in this process, so that faults can be injected. It yields the URL of a run."""
    metrics = Metrics()
    interceptor = Interceptor(None, metrics, calls=16, uploads=4, followers=4, idle=TIMEOUT)
    server = grpc.server(ThreadPoolExecutor(16), interceptors=[interceptor])
    cache = CachePool(1 << 28)
    service = Service(
        open_store(str(root)), cache, Feeds(cache, metrics), metrics.runs, 0, 0, 0, 0, None
    )
    add_CheckpointsServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"wdcp://127.0.0.1:{port}/run"
    finally:
        server.stop(0).wait()


@pytest.fixture(params=["direct", "server"])
def reach(request):
    """Yields the URL of a run under a root, directly or through a server."""
    return serving if request.param == "server" else lambda root: nullcontext(f"{root}/run")


@pytest.fixture
def memory():
    url = f"memory://root-{uuid.uuid4().hex}"
    yield url
    if (filesystem := fsspec.filesystem("memory")).exists(url):
        filesystem.rm(url, recursive=True)


class Upload:
    name, parent_name, state_bytes = PART, None, 1 << 40

    def __init__(self, blocks):
        self._blocks = blocks

    def __iter__(self):
        return iter(self._blocks)


def assert_slow_transfers_finish(url, size):
    data = part(size)
    with Run.open(url, timeout=TIMEOUT) as run:
        start = time.monotonic()
        run.upload(lambda: Upload([data]))
        middle = time.monotonic()
        assert run.read(PART, [(0, len(data))]) == data
    assert min(middle - start, time.monotonic() - middle) > TIMEOUT


@pytest.mark.slow
def test_a_slow_link_to_a_server_is_not_an_outage(tmp_path, caplog):
    with serving(tmp_path) as url, SlowLink(url.split("/")[2], rate=1e6) as link:
        assert_slow_transfers_finish(f"wdcp://{link.address}/run", SLOW_SECONDS * 10**6)
    assert not caplog.text


@pytest.mark.slow
def test_a_slow_link_to_s3_is_not_an_outage(bucket, monkeypatch, caplog):
    # The link is this fast because socket buffers hide the last few megabytes of an upload.
    with SlowLink(os.environ["AWS_ENDPOINT_URL"], rate=8e6, queue_bytes=1 << 19) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{link.address}")
        monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "cachable", False)
        monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "_cache", {})
        assert_slow_transfers_finish(f"{bucket}/{uuid.uuid4().hex}", SLOW_SECONDS * 8 * 10**6)
    assert not caplog.text


@pytest.mark.slow
def test_a_slow_store_is_not_an_outage(reach, memory, monkeypatch, caplog):
    def slowly(call, size):
        def slow(*given, **options):
            result = call(*given, **options)
            time.sleep(size(result) / 1e6)
            return result

        return slow

    file = fsspec.implementations.memory.MemoryFile
    monkeypatch.setattr(file, "write", slowly(file.write, int))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", slowly(MemoryFileSystem.cat_file, len))
    with reach(memory) as url:
        assert_slow_transfers_finish(url, SLOW_SECONDS * 10**6)
    assert not caplog.text


def test_a_folder_syncs_a_large_part_in_pieces(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr("wdcp.repository.stores.local._FIRST_SYNC_BYTES", 1 << 20)
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_size))
    LocalStore(str(tmp_path)).stream("part", [bytes(1 << 20)] * 2)
    assert {1 << 20, 2 << 20} <= set(synced)


@pytest.mark.parametrize(
    ("size", "seconds", "expected"),
    [(4, 0.01, 16), (4, 4, 1), (4, 1000, 0.25), (1, 0.01, 4), (1, 2, 0.5)],
)
def test_pieces_are_sized_to_take_a_second(size, seconds, expected):
    pacer = progress.Pacer(4 << 20)
    pacer.record(size << 20, seconds)
    assert pacer.size == expected * (1 << 20)


@pytest.mark.slow
def test_a_call_that_waits_behind_another_is_not_hung():
    retrier, finished = Retrier("run", TIMEOUT), threading.Event()

    def transfer(_):
        for _ in range(10 * SLOW_SECONDS):
            time.sleep(0.1)
            progress.note()
        finished.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(retrier.call, transfer)
        assert retrier.call(lambda _: finished.wait())


@pytest.mark.slow
def test_a_server_that_is_decoding_is_not_silent(tmp_path, monkeypatch, caplog):
    decode, calls = DecodedState._decode, []

    def slow(*given):
        calls.append(time.sleep(0 if calls else SLOW_SECONDS))
        return decode(*given)

    monkeypatch.setattr(DecodedState, "_decode", slow)
    with serving(tmp_path) as url:
        train(url, [1], timeout=TIMEOUT)
    assert calls
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("call", ["stream", "read"])
def test_a_hung_store_behind_a_live_server_is_given_up(tmp_path, monkeypatch, no_retries, call):
    """The read is a worker's, of chunks that a base points at, in the middle of decoding."""
    real, recovered, hung = getattr(LocalStore, call), threading.Event(), []

    def hang(*given):
        if call == "stream" or threading.current_thread().name.startswith("wdcp-codec"):
            hung.append(given)
            trainer._run.retrier.timeout = 1
            recovered.wait()
        return real(*given)

    with serving(tmp_path) as url, Trainer(url, max_replay=1) as trainer:
        trainer.store(1, 2)
        monkeypatch.setattr(LocalStore, call, hang)
        try:
            with pytest.raises(wdcp.UnavailableError, match="has not answered for 1 s"):
                trainer.store(3)
        finally:
            recovered.set()
    assert hung


@pytest.mark.slow
def test_a_link_that_dies_is_given_up_for_the_next_server(tmp_path, monkeypatch):
    with (
        serving(tmp_path) as url,
        SlowLink(direct := url.split("/")[2], rate=1e6) as link,
        closing(open_repository(f"wdcp://{link.address},{direct}/run")) as repository,
    ):
        repository.head()
        link.down = True
        with monkeypatch.context() as patch:
            patch.setattr("wdcp.repository.grpc.connection._QUIET_SECONDS", 0.1)
            with pytest.raises(wdcp.UnavailableError, match=f"{link.address} is not answering"):
                repository.head()
        assert repository.head().catalog.number == 0


def failing(error, calls):
    def fail(*_, **__):
        calls.append(error)
        raise error

    return fail


def assert_fails_at_once(url, match, calls):
    with Run.open(url) as run, pytest.raises(wdcp.StorageError, match=match) as caught:
        run.upload(lambda: Upload([part()]))
    assert not isinstance(caught.value, wdcp.UnavailableError)
    assert len(calls) == 1


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL])
def test_a_mount_without_rename_fails_at_once(reach, tmp_path, monkeypatch, no_retries, code):
    calls = []
    monkeypatch.setattr(os, "link", failing(OSError(errno.EPERM, "injected"), []))
    monkeypatch.setattr(os, "rename", failing(OSError(code, "injected"), calls))
    with reach(tmp_path) as url:
        assert_fails_at_once(url, "injected.*rename", calls)


def http_error(code):
    return type("HttpError", (Exception,), {"code": code})("injected")


@pytest.mark.parametrize(
    "error",
    [
        OSError("Forbidden: b/bucket/o\ninjected"),
        ValueError("Bad Request: injected"),
        http_error(401),
        NotImplementedError("injected"),
    ],
)
def test_a_backends_refusal_fails_at_once(reach, memory, monkeypatch, no_retries, error):
    calls = []
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", failing(error, calls))
    with reach(memory) as url:
        assert_fails_at_once(url, "injected", calls)


@pytest.mark.parametrize("error", [http_error(429), http_error(503), OSError("?"), EOFError()])
def test_a_backends_other_failures_are_outages(memory, monkeypatch, no_retries, error):
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", failing(error, []))
    with Run.open(memory) as run, pytest.raises(wdcp.UnavailableError):
        run.upload(lambda: Upload([part()]))


@pytest.mark.parametrize(
    ("error", "raised"),
    [(IndexError("injected"), IndexError), (OSError(errno.EIO, "injected"), wdcp.WdcpError)],
)
def test_an_exception_in_the_encoder_fails_at_once(reach, memory, no_retries, error, raised):
    def encode():
        yield b"block"
        raise error

    with reach(memory) as url, Run.open(url) as run, pytest.raises(raised) as caught:
        run.upload(lambda: Upload(encode()))
    assert type(caught.value) is raised
    assert "injected" in str(caught.value)
