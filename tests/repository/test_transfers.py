"""What uploads, reads and deletions cost on an object store, and what their failures leave."""

import asyncio
import errno
import itertools
import os
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import wdcp
from benchmarks.slow_link import SlowLink, _measure_transfer
from wdcp.format.limits import MAX_RECORD_BYTES
from wdcp.repository.stores import open_store, pieces

PIECE = pieces.FIRST_PIECE_BYTES
SMALL_AND_LARGE = pytest.mark.parametrize("size", [1000, PIECE + 1000])


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@pytest.fixture
def s3(bucket):
    return f"{bucket}/run-{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "memory", pytest.param("s3", marks=pytest.mark.extra)])
def store(request):
    if request.param == "memory":
        return open_store(f"memory://run-{uuid.uuid4().hex}")
    return open_store(str(request.getfixturevalue(request.param)))


@pytest.fixture
def intercept(bucket, monkeypatch):
    """Passes each request to S3 to `async handler(method, options, send)`."""
    from aiobotocore.client import AioBaseClient

    call = AioBaseClient._make_api_call

    def install(handler):
        async def intercepted(client, method, options):
            return await handler(method, options, lambda: call(client, method, options))

        monkeypatch.setattr(AioBaseClient, "_make_api_call", intercepted)

    return install


@contextmanager
def counting(url):
    """Yields a store, and the count of its HTTP requests."""
    with SlowLink(os.environ["AWS_ENDPOINT_URL"], rate=1e9, round_trip=0) as link:
        yield open_store(url, {"endpoint_url": f"http://{link.address}"}), link.requests


def test_many_files_are_deleted_and_missing_ones_are_ignored(store):
    for name in "abc":
        store.create(f"parts/{name}", b"data")
    store.delete_many([])
    store.delete_many(["parts/a", "parts/missing", "parts/c"])
    assert store.names("parts") == ["b"]


def test_a_small_part_and_a_batch_of_deletions_are_one_request_each(s3):
    with counting(s3) as (store, requests):
        for name in "abc":
            store.stream(f"parts/{name}", [b"two ", b"blocks"])
        store.delete_many(["parts/a", "parts/b", *(f"parts/{n}" for n in range(998))])
        assert requests == {"PUT": 3, "POST": 1}
        store.delete_many([*(f"parts/{n}" for n in range(1000)), "parts/c"])
        assert requests == {"PUT": 3, "POST": 3}
        assert store.names("parts") == []


def test_a_store_without_batch_deletion_gets_single_requests(s3, intercept):
    store, refused = open_store(s3), []

    async def refuse_batches(method, _, send):
        if method == "DeleteObjects":
            refused.append(method)
            raise OSError(errno.ENOSYS, "injected")
        return await send()

    store.create("parts/a", b"data")
    intercept(refuse_batches)
    store.delete_many(["parts/a", "parts/b"])
    assert refused
    assert store.names("parts") == []


@SMALL_AND_LARGE
def test_a_failed_or_different_upload_leaves_the_stored_copy_alone(store, size):
    data = noise(size)

    def broken_off():
        yield data[:-1]
        raise KeyError("injected")

    store.stream("parts/a", [data])
    with pytest.raises(KeyError, match="injected"):
        store.stream("parts/a", broken_off())
    with pytest.raises(FileExistsError):
        store.stream("parts/a", [noise(size, seed=1)])
    assert store.read("parts/a", [(0, size + 1)]) == data
    assert (store.names("parts"), store.unfinished("parts")) == (["a"], [])
    store.delete("parts/a")


def test_an_upload_whose_reply_was_lost_succeeds_when_s3fs_repeats_it(s3, intercept):
    puts = []

    async def lose_first_reply(method, _, send):
        if method == "PutObject":
            puts.append(method)
        reply = await send()
        if len(puts) == 1:
            raise TimeoutError("injected")
        return reply

    intercept(lose_first_reply)
    open_store(s3).stream("parts/a", [b"data"])
    assert len(puts) == 2
    assert open_store(s3).read("parts/a", [(0, 5)]) == b"data"


def test_a_small_write_does_not_wait_for_permission_to_send(s3):
    store, sent = open_store(s3), []

    def record(request, **_):
        sent.append(request.headers)

    events = store._client().meta.events
    events.register("before-send.s3.PutObject", record)
    store.stream("parts/a", [b"data"])
    events.unregister("before-send.s3.PutObject", record)
    assert ["Expect" in headers for headers in sent] == [False]


@pytest.mark.parametrize("size", [0, 1, 6, 7, 8, 30])
@pytest.mark.parametrize("block", [1, 3, 100])
def test_pieces_have_exactly_their_sizes_whatever_the_blocks(size, block):
    data = noise(size)
    blocks = [b"", *(data[at : at + block] for at in range(0, size, block))]
    found = list(pieces.cut(blocks, itertools.repeat(7)))
    assert found == [data[at : at + 7] for at in range(0, size, 7)]


def test_s3s_limits_leave_room_for_a_part_of_terabytes():
    sizes = list(itertools.islice(pieces.growing_sizes(), 10_000))
    assert min(sizes) >= 5 << 20
    assert max(sizes) <= 5 << 30
    assert sum(sizes) > 5e12


@pytest.mark.parametrize(
    "options",
    [{"endpoint_url": "https://account.r2.cloudflarestorage.com"}, {"fixed_upload_size": True}],
)
def test_pieces_for_r2_stay_equal_for_hundreds_of_gigabytes(s3, intercept, options):
    async def refuse(method, *_):
        raise AssertionError(f"Choosing sizes needs no request, but {method} was called.")

    intercept(refuse)
    sizes = list(itertools.islice(open_store(s3, options)._piece_sizes(), 10_000))
    assert len(set(sizes)) == 1
    assert sum(sizes) > 500e9


@pytest.mark.slow
def test_an_upload_passes_r2s_rule_that_only_the_last_piece_differs(s3, intercept):
    sizes, checked = {}, []

    async def r2(method, options, send):
        if method == "UploadPart":
            sizes[options["PartNumber"]] = len(options["Body"])
        if method == "CompleteMultipartUpload":
            *others, last = (
                sizes[one["PartNumber"]] for one in options["MultipartUpload"]["Parts"]
            )
            checked.append(len(others))
            if len(set(others)) > 1 or last > others[0]:
                raise OSError(errno.EINVAL, "All non-trailing parts must have the same length.")
        return await send()

    intercept(r2)
    blocks = [noise(size) for size in (3 * PIECE // 2, 7, PIECE + 1, PIECE - 5)]
    open_store(s3).stream("parts/a", blocks)
    assert checked == [3]
    assert open_store(s3).read("parts/a", [(0, 4 * PIECE)]) == b"".join(blocks)


@pytest.mark.slow
def test_pieces_go_to_s3_at_once_and_are_joined_in_order(s3, intercept, monkeypatch):
    monkeypatch.setattr(pieces, "_LONG_SILENCE_SECONDS", float("inf"))
    together, passed, size = asyncio.Barrier(4), [], 5 << 20

    async def gather_the_last_four(method, options, send):
        if method == "UploadPart" and options["PartNumber"] > 3:
            passed.append(await asyncio.wait_for(together.wait(), 60))
        return await send()

    intercept(gather_the_last_four)
    store = open_store(s3, {"default_block_size": size})
    store.stream("parts/a", (bytes([number]) * size for number in range(7)))
    assert len(passed) == 4
    assert store.read("parts/a", [(number * size, 1) for number in range(8)]) == bytes(range(7))


@pytest.mark.slow
def test_the_transfer_benchmark_fails_a_transfer_that_used_one_connection(s3, capsys):
    with pytest.raises(SystemExit, match="less than 4 connections"):
        _measure_transfer(s3, 1 << 20, 10e6)
    assert capsys.readouterr().out.count("connections' worth") == 2


def test_an_upload_of_too_many_pieces_says_what_to_set(s3, monkeypatch):
    monkeypatch.setattr("wdcp.repository.stores.s3._MAX_PIECES", 1)
    store = open_store(s3)
    with pytest.raises(wdcp.StorageError, match="larger `default_block_size`"):
        store.stream("parts/a", [bytes(PIECE + 1)])
    assert (store.names("parts"), store.unfinished("parts")) == ([], [])


def test_a_sender_widens_to_its_limit_and_takes_only_one_item_ahead(monkeypatch):
    monkeypatch.setattr(pieces, "_LONG_SILENCE_SECONDS", float("inf"))
    sender, together, ended = pieces.Sender(), threading.Barrier(pieces.MAX_IN_FLIGHT), []
    numbers = range(3 * pieces.MAX_IN_FLIGHT)

    def items():
        for number in numbers:
            assert number - len(ended) <= pieces.MAX_IN_FLIGHT
            yield number

    def request(number):
        if number >= pieces.MAX_IN_FLIGHT:
            together.wait(timeout=30)
        ended.append(number)
        return number

    assert sender.map(request, items()) == list(numbers)


def test_a_sender_makes_one_request_at_a_time_while_they_are_silent(monkeypatch):
    monkeypatch.setattr(pieces, "_LONG_SILENCE_SECONDS", 0.001)
    alone = threading.Lock()

    def request(_):
        assert alone.acquire(blocking=False)
        time.sleep(0.01)
        alone.release()

    assert len(pieces.Sender().map(request, range(5))) == 5


def test_a_sender_stops_taking_items_after_a_failure():
    def request(_):
        raise KeyError("injected")

    items = itertools.count()
    with pytest.raises(KeyError, match="injected"):
        pieces.Sender().map(request, items)
    assert next(items) == 2


@pytest.mark.parametrize("size", [1000, 2 << 20, (5 << 20) + 1])
def test_a_read_returns_what_there_is_of_a_short_file(store, size):
    store.create("commits/a", data := noise(size))
    assert store.read("commits/a", [(0, MAX_RECORD_BYTES)]) == data
    assert store.read("commits/a", [(5, 20 << 20)]) == data[5:]
    assert store.read("commits/a", [(9, 2), (1, 3), (size, 1)]) == data[9:11] + data[1:4]
    store.delete("commits/a")


def test_a_record_or_a_small_range_is_read_with_one_request(s3):
    open_store(s3).create("commits/a", data := noise(1 << 20))
    with counting(s3) as (store, requests):
        assert store.read("commits/a", [(0, MAX_RECORD_BYTES)]) == data
        assert store.read("commits/a", [(1, 500_000)]) == data[1:500_001]
        with pytest.raises(FileNotFoundError):
            store.read("commits/missing", [(0, MAX_RECORD_BYTES)])
        assert requests == {"GET": 3}


@pytest.mark.parametrize(
    ("ranges", "expected"), [([(0, 16 << 20)], 8), ([(at, 10) for at in range(0, 2000, 100)], 20)]
)
def test_a_large_range_or_many_small_ones_are_read_at_once(s3, intercept, ranges, expected):
    open_store(s3).stream("parts/a", [data := noise(sum(ranges[-1]))])
    together, passed = asyncio.Barrier(expected), []

    async def gather(_, __, send):
        passed.append(await asyncio.wait_for(together.wait(), 30))
        return await send()

    intercept(gather)
    found = open_store(s3).read("parts/a", ranges)
    assert found == b"".join(data[at : at + size] for at, size in ranges)
    assert len(passed) == expected


def test_many_threads_read_without_waiting_for_a_connection(s3):
    open_store(s3).create("parts/a", b"data")
    with SlowLink(os.environ["AWS_ENDPOINT_URL"]) as link, ThreadPoolExecutor(32) as pool:
        store, link.down = open_store(s3, {"endpoint_url": f"http://{link.address}"}), True
        reads = [pool.submit(store.read, "parts/a", [(0, 4)]) for _ in range(32)]
        deadline = time.monotonic() + 30
        while (waiting := link.requests["GET"]) < 32 and time.monotonic() < deadline:
            time.sleep(0.01)
        link.down = False
    assert waiting == 32
    assert {read.result() for read in reads} == {b"data"}
