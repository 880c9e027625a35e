"""What sets one kind of store apart from the others."""

import errno
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import wdcp
from tests import s3_server
from tests.helpers import files, steps, verified
from tests.repository.runs import Trainer, assert_restores, resumed, train
from wdcp.repository.client import Run
from wdcp.repository.stores import open_store

# The smallest piece of a multipart upload that S3 allows.
PIECE = 5 << 20


@pytest.fixture
def s3(bucket):
    return f"{bucket}/run-{uuid.uuid4().hex}"


@pytest.fixture
def client(bucket):
    """The class that every request to S3 goes through."""
    from aiobotocore.client import AioBaseClient

    return AioBaseClient


@pytest.fixture
def memory():
    url = f"memory://run-{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_of_racing_creators_exactly_one_wins_and_its_content_stays(anywhere, caplog):
    stores, start = [open_store(anywhere.files) for _ in range(4)], threading.Barrier(4)

    def create(racer, path):
        start.wait()
        try:
            stores[racer].create(path, bytes([racer]) * 1000)
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        for path in (f"commits/{number}" for number in range(3)):
            won = list(pool.map(create, range(4), [path] * 4))
            assert sum(won) == 1
            assert stores[0].read(path, [(0, 2000)]) == bytes([won.index(True)]) * 1000
    assert not caplog.text


def test_a_missing_bucket_is_an_error_and_not_a_new_run(bucket):
    with Trainer("s3://mistyped/run") as trainer:
        for attempt in (trainer.resume, lambda: trainer.store(1), trainer.resume):
            with pytest.raises(wdcp.StorageError, match="'mistyped' does not exist"):
                attempt()


def test_a_key_that_may_only_read_can_restore_but_not_save(s3):
    train(s3, [1, 2])
    before, reader = files(s3), {"key": s3_server.READER_KEY, "secret": s3_server.SECRET}
    assert_restores(s3, 1, 2, storage_options=reader)
    with pytest.raises(wdcp.StorageError, match=r"Step 3 was not saved.*permissions"):
        train(s3, [3], storage_options=reader)
    with pytest.raises(wdcp.StorageError, match="permissions"):
        wdcp.rollback(s3, 1, storage_options=reader)
    assert files(s3) == before


def test_storage_options_take_the_place_of_the_environment(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    options = {
        "key": s3_server.KEY,
        "secret": s3_server.SECRET,
        "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
    }
    train(s3, [1], storage_options=options)
    assert resumed(s3, storage_options=options) == (1, 0)
    with pytest.raises(wdcp.StorageError, match="permissions"):
        resumed(s3, storage_options=options | {"secret": "wrong"})


def test_a_listing_of_many_pages_is_read_to_its_end(s3, client, monkeypatch):
    train(s3, range(1, 6))
    call, pages = client._make_api_call, []

    async def two_at_a_time(self, method, options):
        if method == "ListObjectsV2":
            pages.append(options := options | {"MaxKeys": 2})
        return await call(self, method, options)

    monkeypatch.setattr(client, "_make_api_call", two_at_a_time)
    assert resumed(s3) == (5, 0)
    assert any("ContinuationToken" in page for page in pages)


@pytest.mark.parametrize("can_abort", [True, False])
@pytest.mark.parametrize("failing", ["UploadPart", "CompleteMultipartUpload"])
def test_nothing_refers_to_an_unfinished_upload_and_gc_aborts_it(
    s3, client, monkeypatch, no_retries, failing, can_abort
):
    call, fired = client._make_api_call, []

    async def flaky(self, method, options):
        if (method == failing and options.get("PartNumber") != 1) or (
            method == "AbortMultipartUpload" and not can_abort
        ):
            fired.append(method)
            raise OSError(errno.EIO, "injected")
        return await call(self, method, options)

    noise = np.random.default_rng(0).integers(1 << 32, size=3 * PIECE // 4, dtype=np.uint32)
    options = {"default_block_size": PIECE}
    with monkeypatch.context() as patch:
        patch.setattr(client, "_make_api_call", flaky)
        with Trainer(s3, storage_options=options) as trainer:
            trainer.store(1)
            before, trainer.state["large"] = files(s3), noise
            with pytest.raises(wdcp.UnavailableError, match="injected"):
                trainer.store(2)
    assert failing in fired
    assert files(s3) == before
    assert len(open_store(s3).unfinished("parts")) == (not can_abort)

    with Run.open(s3) as run:
        assert len(run.sweep(dry_run=True)) == (not can_abort)
        # Both gc and the next writer abort it.
        run.sweep() if failing == "UploadPart" else train(s3, [2])
    assert open_store(s3).unfinished("parts") == []
    train(s3, [2])
    assert_restores(s3, 1, 2)


def test_a_part_of_several_pieces_comes_back_from_s3(s3):
    noise = np.random.default_rng(0).integers(1 << 32, size=3 * PIECE // 4, dtype=np.uint32)
    options = {"default_block_size": PIECE}
    with wdcp.Checkpointer(s3, {"noise": noise}, storage_options=options) as checkpoints:
        checkpoints.save(1)
    assert np.array_equal(wdcp.load(s3, storage_options=options)["noise"], noise)


def test_a_run_can_live_in_memory(memory, caplog):
    train(memory, range(1, 7), window=2, max_replay=2, keep_older=0)
    wdcp.rollback(memory, 5)
    assert (steps(memory), resumed(memory)) == ([5], (5, 0))
    assert not verified(memory).damaged
    assert not caplog.text


def test_a_store_that_ignores_conditions_works_with_one_warning(memory, monkeypatch, caplog):
    write = MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda *given, mode: write(*given))
    train(memory, [1, 2, 3])
    assert caplog.text.count("ignores conditional writes") == 1
    assert resumed(memory) == (3, 0)


def test_a_folder_without_hard_links_works_with_one_warning(folder, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    train(folder, [1, 2, 3])
    assert caplog.text.count("no hard links") == 1
    assert resumed(folder) == (3, 0)
    with pytest.raises(FileExistsError):
        open_store(str(folder)).create("wdcp-run", b"again")
