"""How much a transfer keeps in flight, and on how many connections."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from benchmarks.servers import Server
from benchmarks.slow_link import SlowLink
from tests.repository.test_failure_detection import serving
from tests.server.calls import MIB, PART, part, until
from wdcp.errors import UsageError
from wdcp.repository import progress
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.url import open_repository
from wdcp_server.main import _window_size
from wdcp_server.service import Service


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "window"), [((), 16 * MIB), (("--upload-window=4MiB",), 4 * MIB)]
)
def test_an_upload_sends_a_window_without_waiting_for_the_server(tmp_path, flags, window):
    data, sent = part(24 * MIB), []

    def blocks():
        for block in progress.slices(data):
            yield block
            sent.append(len(block))

    with (
        Server(tmp_path, *flags) as server,
        SlowLink(server.address, 1e10, 0, queue_bytes=256 * MIB) as link,
        closing(open_repository(f"wdcp://{link.address}/run")) as repository,
        ThreadPoolExecutor() as threads,
    ):
        repository.head()
        link.down = True
        try:
            upload = threads.submit(repository.upload, PART, blocks())
            until(lambda: sum(sent) >= window - MIB)
            assert sum(sent) <= window + MIB
        finally:
            link.down = False
        upload.result()

    assert (tmp_path / "run/parts" / PART).read_bytes() == data


def test_a_window_that_grpc_cannot_use_is_refused():
    with pytest.raises(UsageError, match="--upload-window takes a size from 64KiB to 1GiB"):
        _window_size("4GiB")


@pytest.mark.parametrize(("size", "connections"), [(1000, 1), (MIB, 4)])
def test_large_reads_at_once_take_a_connection_each(tmp_path, monkeypatch, size, connections):
    data, peers, together = part(MIB), set(), threading.Barrier(4, timeout=60)
    serve, read = Service.Read, StoreBackedRepository.read

    def noting_the_peer(service, request, context):
        peers.add(context.peer())
        return serve(service, request, context)

    def once_all_have_come(*arguments):
        together.wait()
        return read(*arguments)

    monkeypatch.setattr(Service, "Read", noting_the_peer)
    monkeypatch.setattr(StoreBackedRepository, "read", once_all_have_come)
    with (
        serving(tmp_path) as url,
        closing(open_repository(url)) as repository,
        ThreadPoolExecutor(4) as threads,
    ):
        repository.upload(PART, [data])
        found = list(threads.map(lambda _: repository.read(PART, [(0, size)]), range(4)))

    assert found == [data[:size]] * 4
    assert len(peers) == connections
