"""What uploads, reads and deletions cost on an object store, and what their failures leave."""

import errno
import os
import random
import uuid
from contextlib import contextmanager

import pytest

from benchmarks.slow_link import SlowLink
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
