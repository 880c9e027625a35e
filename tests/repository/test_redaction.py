"""A secret in a URL appears in no message, log line, output or chain of exceptions."""

import errno
import logging
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import wdcp
from tests.repository.runs import train
from wdcp import cli
from wdcp.repository.client import Run
from wdcp.repository.redaction import safe_url

SECRET = "s3cret"
URLS = [f"memory://me:{SECRET}@host/run", f"memory://host/run?sig={SECRET}"]


@pytest.fixture(autouse=True)
def empty_memory(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])


def whole_chain(error):
    if error is None:
        return ""
    return f"{error!r} {error} {whole_chain(error.__cause__)} {whole_chain(error.__context__)}"


@pytest.mark.parametrize(
    ("url", "safe"),
    [
        ("sftp://me:pw@host:22/run", "sftp://me:***@host:22/run"),
        ("s3://key:a/b@c?d#e::f@bucket/run", "s3://key:***@bucket/run"),
        ("redis://:pw@host/run", "redis://:***@host/run"),
        ("az://box/run?sv=1&sig=a%2Fb==&bare", "az://box/run?sv=***&sig=***&***"),
        ("zip://run::ftp://me:pw@host/a.zip", "zip://run::ftp://me:***@host/a.zip"),
        ("a://x?k=v::cache::https://token@host/b", "a://x?k=***::cache::https://***@host/b"),
    ],
)
def test_secrets_are_hidden(url, safe):
    assert safe_url(url) == safe_url(safe) == safe


@pytest.mark.parametrize(
    "url",
    [
        "runs/a:b@c?d=e",
        "file:///runs/a:b@c?d=e",
        "abfs://container@account/run",
        "wdcp://a:7411,b:7411/me@work",
        "wdcp://[::1]:7411/me@work",
        "wdcp://host/12:30@work",
    ],
)
def test_other_locations_are_unchanged(url):
    assert safe_url(url) == url


@pytest.mark.parametrize(
    "url",
    [
        f"unknown://me:{SECRET}@host/run",
        f"zip://run::unknown://me:{SECRET}@host/run",
        f"S3:/me:{SECRET}@bucket/run",
        f"wdcp://me:{SECRET}/x@host/run",
        f"https://me:{SECRET}/x@host/run",
        f"memory://me:{SECRET}@host/\0",
        Path(f"sftp://me:{SECRET}@host/run"),
        f"sftp://me:{SECRET}@host/run".encode(),
        *URLS,
    ],
)
def test_a_refused_location_is_not_quoted(url):
    with pytest.raises(wdcp.WdcpError) as caught:
        wdcp.load(url)
    assert SECRET not in whole_chain(caught.value)


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("make", [RuntimeError, lambda text: OSError(errno.EIO, text, text)])
def test_a_backends_error_is_redacted(url, make, monkeypatch, caplog):
    def fail(_, path, **__):
        raise make(f"injected at {path}") from ValueError(SECRET)

    monkeypatch.setattr(MemoryFileSystem, "ls", fail)
    with pytest.raises(wdcp.UnavailableError, match=r"injected at .*\*\*\*") as caught:
        wdcp.load(url, timeout=0.1)
    assert SECRET not in whole_chain(caught.value) + caplog.text


@pytest.mark.parametrize("url", URLS)
def test_logs_commands_and_what_ranks_exchange_hold_no_secret(url, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "wdcp")
    for step in (1, 2):
        train(url, [step])
    report, root = tmp_path / "report.html", f"memory://me:{SECRET}@host"
    for command in (
        ["copy", url, f"{root}/copy"],
        ["list", root, "--json"],
        ["report", url, "-o", str(report)],
    ):
        cli.app(command, standalone_mode=False)
    with Run.open(url) as run:
        outputs = [caplog.text, "".join(capsys.readouterr()), run.name, run.identity]
    assert all("***" in output for output in outputs)
    assert SECRET not in "".join(outputs) + report.read_text()
