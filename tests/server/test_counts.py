"""The limits on a token's runs and leases."""

import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import wdcp
from benchmarks.servers import Server
from tests.helpers import catalog
from tests.repository.runs import assert_restores, listed, resumed, train
from wdcp.repository.client import Run
from wdcp.repository.interface import LEASE_SECONDS
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import open_store
from wdcp_server.auth.tokens import add_token
from wdcp_server.limits.counts import LeaseLimit, RunLimit


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    add_token(folder / "tokens", "unused", [""], write=False)
    flags = f"--tokens={folder}/tokens", "--max-runs=2", "--max-leases=2", "--memory=0"
    with open(folder / "log", "w") as log, Server(folder / "store", *flags, log=log) as server:
        yield server


@pytest.fixture
def log_in(strict, monkeypatch):
    tokens = Path(strict.store).with_name("tokens")
    return lambda name: monkeypatch.setenv("WDCP_TOKEN", add_token(tokens, name, [""], write=True))


def test_a_token_creates_only_so_many_runs_until_one_is_deleted(strict, log_in):
    train(f"{strict.store}/older", [1])
    log_in("sweep")
    train(strict.url("a"), [1])
    train(strict.url("b"), [1])
    with pytest.raises(wdcp.LimitError, match=r"created 2 runs.*--max-runs"):
        train(strict.url("c"), [1])
    assert "c" not in listed(strict.store, "")
    train(strict.url("a"), [2])
    train(strict.url("older"), [2])

    shutil.rmtree(f"{strict.store}/b")
    train(strict.url("c"), [1])
    with pytest.raises(wdcp.LimitError):
        train(strict.url("b"), [1])
    log_in("colleague")
    train(strict.url("b"), [1])


def test_a_run_counts_while_its_first_upload_is_still_arriving(tmp_path):
    limit = RunLimit(open_store(str(tmp_path)), 1)
    with ExitStack() as uploads:
        for _rank in range(2):
            uploads.enter_context(limit.uploading("token", "a"))
        with pytest.raises(wdcp.LimitError):
            uploads.enter_context(limit.uploading("token", "b"))


def test_a_reader_past_the_limit_on_leases_reads_without_one(strict, log_in):
    log_in("readers")
    url = strict.url("read")
    train(url, [1])
    parts = list(catalog(url).parts)
    with Run.open(url) as run:
        first, second, third = (run.lease(parts) for _ in range(3))
        assert third is None
        assert_restores(url, 1)
        assert resumed(url) == (1, 0)
        assert listed(strict.store, "read/leases") == {first, second}
        assert "--max-leases" in Path(strict.store).with_name("log").read_text()
        run.release(first)
        assert run.lease(parts)
    log_in("other readers")
    with Run.open(url) as run:
        assert run.lease(parts)


def test_an_expired_lease_is_deleted_to_make_room(folder, monkeypatch):
    train(folder, [1])
    parts = list(catalog(folder).parts)
    limit = LeaseLimit(lambda _: StoreBackedRepository(open_store(str(folder))), 1)
    assert limit.lease("token", "run", parts)
    later = time.time() + LEASE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    second = limit.lease("token", "run", parts)
    assert listed(folder, "leases") == {second}
