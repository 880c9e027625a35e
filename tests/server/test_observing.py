"""The server as an operator's tools see it: grpcurl, Prometheus's parser, and a reader of logs."""

import json
import os
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import wdcp
from tests.cli.helpers import save_each
from tests.helpers import ROOT, catalog, tiny
from tests.server.guarded import running
from wdcp.errors import UnauthenticatedError, UsageError
from wdcp.repository.grpc.client import GrpcRepository
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.interface import RunSummary
from wdcp_server.metrics import NewestSteps

GRPCURL = ROOT / ".tools/ops/bin/grpcurl"
SERVICE = pb.DESCRIPTOR.services_by_name["Checkpoints"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with running(tmp_path_factory.mktemp("observed")) as server:
        yield server


@pytest.fixture
def guarded(shared, monkeypatch):
    shared.log_in(monkeypatch, shared.admin)
    return shared


@pytest.fixture
def grpcurl(guarded):
    if not GRPCURL.exists():
        reason = "no grpcurl: `make test-all` installs it if micromamba, mamba or conda is there"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    def run(*words, data=None, token=None):
        command = [GRPCURL, "-cacert", guarded.authority.certificate]
        command += ["-d", json.dumps(data)] if data else []
        command += ["-H", f"authorization: Bearer {token}"] if token else []
        result = subprocess.run([*command, guarded.address, *words], capture_output=True, text=True)
        return result.stderr if result.returncode else result.stdout

    return run


@pytest.mark.extra
def test_grpcurl_lists_the_services_and_checks_health_without_a_token(grpcurl):
    assert {SERVICE.full_name, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert set(grpcurl("list", SERVICE.full_name).split()) == {
        method.full_name for method in SERVICE.methods
    }
    for service in ("", SERVICE.full_name):
        reply = grpcurl("grpc.health.v1.Health/Check", data={"service": service})
        assert json.loads(reply) == {"status": "SERVING"}
    assert "NotFound" in grpcurl("grpc.health.v1.Health/Check", data={"service": "other"})


@pytest.mark.extra
def test_grpcurl_reads_and_writes_with_a_token(guarded, grpcurl):
    save_each(guarded.url("curled/run"), {"value": 1}, {"value": 2})
    search, commit = (f"{SERVICE.full_name}/{rpc}" for rpc in ("Search", "Commit"))

    assert "Unauthenticated" in grpcurl(search, data={"run": "curled"})
    found = grpcurl(search, data={"run": "curled"}, token=guarded.admin)
    assert '"name": "run"' in found
    assert '"step": "2"' in found
    rollback = {"id": "0-0123456789abcdef-0", "step": 1}
    grpcurl(commit, data={"run": "curled/run", "rollback": rollback}, token=guarded.admin)
    assert wdcp.load(guarded.url("curled/run")) == {"value": 1}


def scrape(server):
    """Each sample, by its name and the values of its labels in their alphabetical order."""
    with closing(HTTPConnection(server.metrics_address)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    assert server.admin not in text
    return {
        (one.name, *(one.labels[label] for label in sorted(one.labels))): one.value
        for family in text_string_to_metric_families(text)
        for one in family.samples
    }


def scrape_when(server, ready):
    while not ready(samples := scrape(server)):
        time.sleep(0.05)
    return samples


def settled(server):
    return scrape_when(server, lambda samples: not samples["wdcp_active_calls",])


@pytest.mark.slow
def test_the_metrics_agree_with_a_training_run_and_survive_a_restart(guarded, monkeypatch):
    name, run, before = 'team/"gpt" é', tiny(), settled(guarded)
    url, started = guarded.url(name), time.time()
    with wdcp.Checkpointer(url, run.state) as checkpoints:
        for _ in checkpoints.steps(5):
            run.step()
    wdcp.load(url)
    with monkeypatch.context() as patch:
        patch.delenv("WDCP_TOKEN")
        with pytest.raises(UnauthenticatedError):
            wdcp.load(url)
    after, stats = settled(guarded), checkpoints.stats

    def grown(*key):
        return after[key] - before.get(key, 0)

    assert after["wdcp_run_step", name] == 5
    assert (after["wdcp_run_finished", name], after["wdcp_run_diverged", name]) == (1, 0)
    assert 0 < after["wdcp_run_step_age_seconds", name] < time.time() - started
    assert grown("wdcp_calls_total", "ok", "Upload") == 5
    assert grown("wdcp_calls_total", "ok", "Commit") == 6  # A claim, and five saves.
    assert grown("wdcp_calls_total", "UnauthenticatedError", "Head") == 1
    assert grown("wdcp_call_seconds_bucket", "+Inf", "Upload") == 5
    assert 0 < grown("wdcp_call_seconds_sum", "Upload") < time.time() - started
    assert 1 <= grown("wdcp_received_bytes_total", "Upload") / stats.sent_bytes < 1.01
    assert 0.9 < grown("wdcp_sent_bytes_total", "ReadDecoded") / stats.state_bytes < 1.1
    assert stats.state_bytes <= grown("wdcp_replica_bytes") < after["wdcp_replica_budget_bytes",]
    assert (after["wdcp_replica_budget_bytes",], after["wdcp_active_uploads",]) == (64 << 20, 0)

    wdcp.rollback(url, 3)
    assert scrape(guarded)["wdcp_run_step", name] == 3
    saved = catalog(url).timeline[-1].time
    guarded.kill()
    guarded.start()
    least = time.time() - saved
    again = scrape_when(guarded, lambda samples: ("wdcp_run_step", name) in samples)
    assert (again["wdcp_run_step", name], again["wdcp_replica_bytes",]) == (3, 0)
    assert least <= again["wdcp_run_step_age_seconds", name] <= time.time() - saved


def test_a_search_of_the_store_does_not_undo_a_save_and_old_runs_are_left_out():
    newest = NewestSteps()
    newest.note(RunSummary("live", step=2, time=time.time()))
    newest.note(RunSummary("live", step=1, time=time.time()), replace=False)
    newest.note(RunSummary("old", step=1, time=time.time() - 8 * 24 * 3600))

    steps = next(newest.collect())
    assert [(one.labels, one.value) for one in steps.samples] == [({"run": "live"}, 2)]


def test_each_call_is_one_line_of_json_whatever_its_run_is_called(guarded):
    save_each(guarded.url("logged"), {"value": 1})
    forged = 'x"}\n{"level": "forged"}'
    remote = GrpcRepository([guarded.address], forged, tls=True)
    with closing(remote), pytest.raises(UsageError):
        remote.head()

    lines = {(one.get("rpc"), one.get("run")): one for one in guarded.logged()}
    saved = {"level": "info", "outcome": "ok", "token_name": "admin"}
    assert lines["Commit", "logged"].items() >= saved.items()
    assert lines["Head", forged].items() >= {"level": "warning", "outcome": "UsageError"}.items()
    assert "forged" not in {one["level"] for one in guarded.logged()}


def test_a_diverged_run_shows_in_the_metrics_even_after_a_restart(guarded):
    state = {"weight": torch.tensor([float("nan")], requires_grad=True)}
    with wdcp.Checkpointer(guarded.url("diverged"), state) as checkpoints:
        checkpoints.save(1)
    before = scrape(guarded)
    guarded.kill()
    guarded.start()
    after = scrape_when(guarded, lambda samples: ("wdcp_run_step", "diverged") in samples)

    for samples in before, after:
        assert samples["wdcp_run_diverged", "diverged"] == 1
        assert samples["wdcp_run_finished", "diverged"] == 0
