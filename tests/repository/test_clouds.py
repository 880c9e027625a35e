"""Google Cloud Storage and Azure Blob Storage, on emulators. `make test-clouds` runs these."""

import json
import os
import random
import signal
import threading
import uuid
from datetime import UTC, datetime, timedelta
from itertools import repeat

import numpy as np
import pytest

import wdcp
from benchmarks.servers import Server
from tests import emulators
from tests.emulators import Reply
from tests.forks import launch
from tests.helpers import assert_same, files, saved_form, steps, tiny, verified
from tests.repository.runs import Trainer, assert_restores, resumed, train
from tests.repository.test_redaction import whole_chain
from tests.s3_server import BUCKET
from wdcp.repository import progress
from wdcp.repository.client import Run
from wdcp.repository.stores import open_store, pieces

pytestmark = pytest.mark.cloud

PIECE = 16 << 10


@pytest.fixture(params=["gcs", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def url(cloud):
    return f"{cloud.url}/run-{uuid.uuid4().hex}"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "growing_sizes", lambda: repeat(PIECE))


def intercept(monkeypatch, proxy, answer=lambda request: None):
    """Let `answer` reply in the emulator's place, unless it returns None. Return the requests."""
    requests = []

    def hook(request):
        requests.append(request)
        return answer(request) or proxy.forward(request)

    monkeypatch.setattr(proxy, "hook", hook)
    return requests


def noise(size):
    return np.random.default_rng(0).bytes(size)


def is_piece(request):
    return len(request.body) == PIECE


def is_batch(request):
    return "batch" in request.target


def train_gpt(url, die_at=None):
    training = tiny()
    with wdcp.Checkpointer(url, training.state, window=3, max_replay=4) as checkpoints:
        for step in checkpoints.steps(12):
            training.step()
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return saved_form(training.state)


def test_a_killed_trainer_resumes_bit_for_bit(url, tmp_path):
    assert launch(train_gpt, url, die_at=8) == [-signal.SIGKILL]
    assert 5 <= steps(url)[-1] < 8
    assert_same(train_gpt(url), train_gpt(tmp_path / "unbroken"))
    assert_same(wdcp.load(url), wdcp.load(tmp_path / "unbroken"))
    assert not verified(url).damaged


def test_a_server_keeps_its_runs_in_a_bucket(url):
    with Server(url) as server:
        train(server.url("run"), [1, 2])
        assert resumed(server.url("run")) == (2, 0)
    assert_restores(f"{url}/run", 1, 2)


def test_every_alias_names_the_same_run(cloud, url):
    train(url, [1])
    name = url.rpartition("/")[2]
    long_form = f"{BUCKET}@{emulators.ACCOUNT}.dfs.core.windows.net"
    aliases = {
        "gs": [f"gcs://{BUCKET}", f"GS://{BUCKET}"],
        "az": [f"abfs://{BUCKET}", f"abfss://{long_form}", f"az://{long_form}"],
    }
    for root in aliases[cloud.scheme]:
        assert resumed(f"{root}/{name}") == (1, 0)
    assert (name, True) in open_store(cloud.url).entries("")


@pytest.mark.parametrize("name", ["mistyped", "Mis_typed"])
def test_a_missing_bucket_is_an_error_and_not_a_new_run(cloud, name):
    with Trainer(f"{cloud.scheme}://{name}/run") as trainer:
        for attempt in (trainer.resume, lambda: trainer.store(1), trainer.resume):
            with pytest.raises(wdcp.StorageError, match=f"'{name}' does not exist"):
                attempt()
    with pytest.raises(wdcp.StorageError, match="does not exist"):
        open_store(f"{cloud.scheme}://{name}/run").stream("parts/a", [b"a"])


@pytest.mark.parametrize("status", [429, 499, 503])
def test_only_wdcp_retries_and_the_global_generator_is_untouched(
    cloud, url, monkeypatch, caplog, status
):
    failed = set()

    def fail_once(request):
        if (kind := (request.method, is_batch(request))) not in failed:
            failed.add(kind)
            return Reply(status, [("x-ms-error-code", "ServerBusy")])
        return None

    with Trainer(url, window=1, max_replay=0, keep_older=0) as trainer:
        before = random.getstate()
        intercept(monkeypatch, cloud, fail_once)
        trainer.store(1, 2, 3)
    assert random.getstate() == before
    assert len(failed) >= 3
    assert "Trying again" in caplog.text
    assert {record.name for record in caplog.records} == {"wdcp"}
    assert resumed(url) == (3, 0)

    requests = intercept(monkeypatch, cloud, lambda _: Reply(status))
    with pytest.raises(OSError):  # noqa: PT011
        open_store(url).stream("parts/a", [b"a"])
    assert len(requests) == 1


def test_renewing_a_google_token_survives_an_outage_and_leaves_the_generator(gcs, monkeypatch):
    from google.oauth2.credentials import Credentials

    # Google's library tries three times by itself.
    replies = [Reply(503)] * 3 + [Reply(200, (), b'{"access_token": "a", "expires_in": 3600}')]
    requests = intercept(monkeypatch, gcs, lambda one: one.target == "/token" and replies.pop(0))
    secrets = dict.fromkeys(("refresh_token", "client_id", "client_secret"), "none")
    token = Credentials(None, token_uri=f"http://{gcs.address}/token", **secrets)
    before = random.getstate()
    train(f"{gcs.url}/renewed", [1], storage_options={"token": token})

    assert random.getstate() == before
    assert not replies
    assert requests[-1].headers["authorization"] == "Bearer a"


def test_getting_an_azure_token_leaves_the_generator(azure, monkeypatch, no_retries):
    from azure.core.credentials import AccessToken

    class Credential:
        asked = False

        async def get_token(self, *scopes, **options):
            self.asked = True
            return AccessToken("a", 1 << 40)

    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    credential, before = Credential(), random.getstate()
    host = f"127.0.0.1:{azure.emulator_port}"
    options = {"account_name": emulators.ACCOUNT, "account_host": host, "credential": credential}
    # A token is sent only over TLS, which the emulator is not set up for.
    with pytest.raises(wdcp.UnavailableError):
        wdcp.load(f"{azure.url}/run", storage_options=options)

    assert credential.asked
    assert random.getstate() == before


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_retried(cloud, url, monkeypatch, status):
    train(url, [1])
    body = json.dumps({"error": {"code": status, "message": "Not allowed"}}).encode()
    requests = intercept(monkeypatch, cloud, lambda _: Reply(status, (), body))
    with pytest.raises(wdcp.StorageError, match="permissions") as caught:
        resumed(url)
    assert not isinstance(caught.value, wdcp.UnavailableError)
    assert len({one.target for one in requests}) == len(requests)


def sas_options(azure, permission):
    from azure.storage.blob import generate_container_sas

    token = generate_container_sas(
        emulators.ACCOUNT,
        BUCKET,
        emulators.KEY,
        permission=permission,
        expiry=datetime.now(UTC) + timedelta(hours=1),
    )
    connection = emulators.connection_string(azure, f"SharedAccessSignature={token}")
    return {"connection_string": connection}, token.partition("sig=")[2][:8]


def test_a_sas_token_that_may_only_read_can_restore_but_not_save(azure):
    url = f"{azure.url}/sas"
    train(url, [1, 2], storage_options=sas_options(azure, "rwdl")[0])
    before, (reader, signature) = files(url), sas_options(azure, "rl")
    assert_restores(url, 1, 2, storage_options=reader)
    with pytest.raises(wdcp.StorageError, match=r"Step 3 was not saved.*permissions") as caught:
        train(url, [3], storage_options=reader)
    assert signature not in whole_chain(caught.value)
    assert files(url) == before


def test_an_error_that_quotes_a_request_hides_its_sas_token(azure, monkeypatch, no_retries):
    import aiohttp

    async def time_out(self, request, *_, **__):
        raise TimeoutError  # aiohttp then names the request's URL.

    options, signature = sas_options(azure, "rl")
    monkeypatch.setattr(aiohttp.BaseConnector, "connect", time_out)
    with pytest.raises(wdcp.UnavailableError, match=r"sig=\*\*\*") as caught:
        wdcp.load(f"{azure.url}/run", storage_options=options)
    assert signature not in whole_chain(caught.value)


@pytest.mark.parametrize("key", ["d3Jvbmcta2V5", "not-base64!"])
def test_a_wrong_azure_key_is_refused_and_not_shown(azure, key):
    options = {"connection_string": emulators.connection_string(azure, f"AccountKey={key}")}
    with pytest.raises(wdcp.StorageError, match="permissions") as caught:
        wdcp.load(f"{azure.url}/run", storage_options=options)
    assert key not in whole_chain(caught.value)


def test_without_an_azure_account_the_error_says_how_to_name_one(azure, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME", raising=False)
    with pytest.raises(wdcp.UsageError, match="Set AZURE_STORAGE_ACCOUNT_NAME"):
        wdcp.load(f"{azure.url}/run", storage_options={"anon": True})


def test_each_small_operation_is_one_request_and_leaves_the_generator(cloud, url, monkeypatch):
    store, requests, before = open_store(url), intercept(monkeypatch, cloud), random.getstate()
    store.stream("parts/a", [b"one", b"two"])
    store.create("parts/b c+d", b"three", durable=False)
    assert store.names("parts") == ["a", "b c+d"]
    assert store.size("parts/a") == 6
    assert store.read("parts/a", [(2, 3)]) == b"etw"
    store.delete_many(["parts/a", "parts/b c+d", "parts/missing"])
    assert store.names("parts") == []
    assert len(requests) == 7
    assert random.getstate() == before


def test_if_a_batch_is_refused_files_are_deleted_one_by_one(cloud, url, monkeypatch):
    store = open_store(url)
    for name in "abc":
        store.create(name, b"x", durable=False)
    requests = intercept(monkeypatch, cloud, lambda one: is_batch(one) and Reply(400))
    store.delete_many(["a", "b"])
    assert is_batch(requests[0])
    assert store.names("") == ["c"]


def test_a_listing_of_many_pages_is_read_to_its_end(cloud, url, monkeypatch):
    store = open_store(url)
    for name in "abcde":
        store.create(name, b"x", durable=False)

    def two_at_a_time(request):  # The emulator of GCS has no pages of its own.
        items = json.loads(cloud.forward(request).body)["items"]
        start = int(request.query.get("pageToken", 0))
        more = {"nextPageToken": str(start + 2)} if items[start + 2 :] else {}
        return Reply(200, (), json.dumps({"items": items[start : start + 2], **more}).encode())

    if cloud.scheme == "gs":
        requests = intercept(monkeypatch, cloud, two_at_a_time)
    else:
        from azure.storage.blob.aio import ContainerClient

        walk, requests = ContainerClient.walk_blobs, intercept(monkeypatch, cloud)
        monkeypatch.setattr(
            ContainerClient, "walk_blobs", lambda *given: walk(*given, results_per_page=2)
        )
    assert store.names("") == list("abcde")
    assert len(requests) == 3


def test_a_large_file_goes_up_in_parallel_and_is_never_replaced(
    cloud, url, monkeypatch, small_pieces
):
    # GCS composes at most 32 objects at a time.
    store, data = open_store(url), noise(40 * PIECE + 5)
    together = threading.Barrier(4, timeout=60)
    meeting = {data[at * PIECE : (at + 1) * PIECE] for at in range(30, 34)}

    def meet(request):
        if request.body in meeting:
            together.wait()

    monkeypatch.setattr(pieces, "_LONG_SILENCE_SECONDS", float("inf"))
    requests = intercept(monkeypatch, cloud, meet)
    store.stream("parts/a", [data])
    assert sum(map(is_piece, requests)) == 40
    assert not together.broken
    composed = [json.loads(one.body) for one in requests if "/compose" in one.target]
    assert all(len(one["sourceObjects"]) <= 32 for one in composed)

    with pytest.raises(FileExistsError):
        store.stream("parts/a", [bytes(2 * PIECE)])
    assert files(url) == {"parts/a": data}


def test_an_upload_reports_progress_while_one_request_is_sent(url):
    class Counter(progress.Progress):
        notes = 0

        def note(self):
            self.notes += 1

    store, counter, data = open_store(url), Counter(), noise(16 * progress.PIECE_BYTES)
    counter.run(store.stream, "parts/a", [data])
    assert counter.notes >= 16
    assert store.read("parts/a", [(0, len(data))]) == data


@pytest.mark.parametrize("can_delete", [True, False])
def test_an_upload_that_fails_leaves_only_garbage_and_the_next_writer_deletes_it(
    cloud, url, monkeypatch, small_pieces, no_retries, can_delete
):
    def fail(request):
        is_last = "/compose" in request.target or "comp=blocklist" in request.target
        is_deletion = is_batch(request) or request.method == "DELETE"
        return (is_last or (is_deletion and not can_delete)) and Reply(503)

    with Trainer(url) as trainer:
        trainer.store(1)
    before = files(url)
    with monkeypatch.context() as patch, Trainer(url) as trainer:
        trainer.resume()
        trainer.state["large"] = np.frombuffer(noise(3 * PIECE), np.uint8)
        requests = intercept(patch, cloud, fail)
        with pytest.raises(wdcp.UnavailableError, match="not saved"):
            trainer.store(2)
    assert any(map(is_piece, requests))
    assert (files(url) == before) == (can_delete or cloud.scheme == "az")

    with Run.open(url) as run:
        assert set(run.sweep(dry_run=True)) == files(url).keys() - before.keys()
    train(url, [2])
    assert not [path for path in files(url) if path.endswith(".tmp")]
    assert_restores(url, 1, 2)
