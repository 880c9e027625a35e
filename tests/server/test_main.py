"""The server's flags and their variables, and all that must stop it from starting."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import typer
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

import wdcp
from tests.cli.helpers import save_each
from tests.server.certificates import Authority
from wdcp.errors import UsageError
from wdcp_server import main, server
from wdcp_server.auth.tokens import add_token
from wdcp_server.main import check_exposure
from wdcp_server.server import Address

COMMAND = typer.main.get_command(main.app)
WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(grpc_health=None, grpc_reflection=None, torch=None)
from wdcp_server.main import main
main()
"""


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs the command among good and bad files, and returns its one line. It cannot listen."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "log_as_json", lambda _: None)
    monkeypatch.setattr(server, "serve", lambda *_: pytest.fail("It started."))
    authority = Authority(tmp_path)
    authority.issue("good")
    authority.issue("other")
    authority.issue("locked", password=b"password")
    authority.issue("edwards", key=ed25519.Ed25519PrivateKey.generate())
    authority.issue("p521", key=ec.generate_private_key(ec.SECP521R1()))
    add_token(Path("tokens"), "admin", [""], write=True)
    Path("typo").write_text(Path("tokens").read_text().replace("prefixes", "prefix"))
    Path("escape").write_text(Path("tokens").read_text().replace('[""]', '[".."]'))
    Path("twice").write_text(2 * Path("tokens").read_text())
    Path("junk").write_bytes(b"\xff\x00junk")
    Path("empty").touch()

    def run(flags):
        arguments = ["wdcp-server", "--store", "store", "--listen", "127.0.0.1:0", *flags.split()]
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as stopped:
            main.main()
        out, error = capsys.readouterr()
        assert (stopped.value.code, out, error.count("\n")) == (2, "", 1)
        return error

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tls-cert good.pem", "Give both --tls-cert and --tls-key"),
        ("--tls-key good.key", "Give both --tls-cert and --tls-key"),
        ("--client-ca authority.pem", "--client-ca needs --tls-cert"),
        ("--tls-cert gone --tls-key good.key", "--tls-cert names: No such file"),
        ("--tls-cert junk --tls-key good.key", "--tls-cert: junk holds no certificate"),
        ("--tls-cert good.key --tls-key good.pem", "--tls-cert: good.key holds no certificate"),
        ("--tls-cert good.pem --tls-key gone", "--tls-key names: No such file"),
        ("--tls-cert good.pem --tls-key empty", "--tls-key: empty is not the PEM key"),
        ("--tls-cert good.pem --tls-key other.key", "other.key is not the PEM key of good.pem"),
        ("--tls-cert locked.pem --tls-key locked.key", "locked.key is encrypted"),
        ("--tls-cert edwards.pem --tls-key edwards.key", "Give an RSA or P-256 key"),
        ("--tls-cert p521.pem --tls-key p521.key", "Give an RSA or P-256 key"),
        ("--tls-cert good.pem --tls-key good.key --client-ca .", "--client-ca names: Is a dir"),
        ("--tls-cert good.pem --tls-key good.key --client-ca empty", "--client-ca: empty holds no"),
        ("--tokens gone", "--tokens names: No such file"),
        ("--tokens empty", "empty is empty"),
        ("--tokens junk", "Line 1 of junk"),
        ("--tokens typo", "Line 2 of typo"),
        ("--tokens escape", "Line 2 of escape"),
        ("--tokens twice", "Line 4 of twice repeats the token named 'admin'"),
        ("--store junk", "junk: Not a directory"),
        ("--store junk/store", "junk/store: Not a directory"),
        ("--store unknown://store", "Cannot open unknown://store"),
        ("--store unknown://me:s3cret@store", "Cannot open unknown://me:***@store:"),
        ("--store wdcp://localhost:1/store", "Cannot open wdcp://"),
        ("--store=", "--store needs a folder"),
        ("--listen 127.0.0.1:65536", "--listen takes HOST:PORT"),
        ("--metrics 9411", "--metrics takes HOST:PORT"),
        ("--memory lots", "--memory takes a size"),
        ("--max-run-size -1", "--max-run-size takes a size"),
    ],
)
def test_a_mistake_stops_it_with_one_line(refusal, flags, message):
    assert message in refusal(flags)


def test_an_endless_drain_is_refused_at_the_start():
    with pytest.raises(typer.BadParameter, match="86400"):
        COMMAND.make_context("wdcp-server", ["--store", "store", "--drain-timeout", "inf"])


def test_a_store_that_can_only_be_read_stops_it(refusal):
    os.mkdir("store")
    # Permissions would not stop root.
    with mock.patch("os.link", side_effect=OSError(30, "Read-only file system")) as link:
        assert "store: Read-only file system" in refusal("")
    assert link.called


@pytest.mark.parametrize("flag", ["--listen", "--metrics"])
def test_a_taken_port_stops_it_with_one_line(tmp_path, flag):
    command = [sys.executable, "-m", "wdcp_server", "--store", tmp_path, "--listen", "127.0.0.1:0"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = subprocess.run([*command, flag, address], capture_output=True, text=True)

    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == (
        f"wdcp-server: Cannot listen on {address}: Address already in use. "
        f"Choose another with {flag}.\n"
    )


@pytest.mark.parametrize(
    ("flags", "lacking"),
    [
        ("", "Add --tls-cert and --tls-key, and --tokens or --client-ca, or pass --insecure"),
        ("--tokens tokens", "Add --tls-cert and --tls-key, or pass"),
        ("--tls-cert good.pem --tls-key good.key", "Add --tokens or --client-ca, or pass"),
    ],
)
def test_off_loopback_it_needs_tls_and_authentication(refusal, monkeypatch, flags, lacking):
    monkeypatch.setattr(Address, "check_free", lambda *_: pytest.fail("It would have bound."))
    monkeypatch.setenv("WDCP_SERVER_INSECURE", "false")
    assert lacking in refusal(f"--listen 0.0.0.0:0 {flags}")


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "[::]", "192.0.2.1", "127.0.0.1", "[::1]", "localhost"]
)
@pytest.mark.parametrize("tls", [True, False])
@pytest.mark.parametrize("authenticated", [True, False])
@pytest.mark.parametrize("insecure", [True, False])
def test_which_addresses_are_allowed(host, tls, authenticated, insecure):
    def check():
        address = Address.parse("--listen", f"{host}:7411")
        check_exposure(address, tls=tls, authenticated=authenticated, insecure=insecure)

    if host in ("127.0.0.1", "[::1]", "localhost") or insecure or (tls and authenticated):
        check()
    else:
        with pytest.raises(UsageError, match="not a loopback address"):
            check()


@pytest.mark.parametrize("flag", [parameter.opts[0] for parameter in COMMAND.params])
def test_every_flag_has_a_variable(flag, monkeypatch):
    def parsed(*arguments):
        return COMMAND.make_context("wdcp-server", list(arguments)).params

    monkeypatch.setenv("WDCP_SERVER_STORE", "store")
    value = {"--log-level": "debug", "--insecure": "true"}.get(flag, "77")
    default, flagged = parsed(), parsed(flag) if flag == "--insecure" else parsed(flag, value)
    monkeypatch.setenv("WDCP_SERVER" + flag[1:].upper().replace("-", "_"), value)

    assert parsed() == flagged != default


@pytest.mark.slow
def test_it_serves_from_variables_alone_and_without_the_server_extra(tmp_path, monkeypatch):
    monkeypatch.setenv("WDCP_TOKEN", add_token(tmp_path / "tokens", "admin", [""], write=True))
    monkeypatch.setenv("WDCP_SERVER_TOKENS", str(tmp_path / "tokens"))
    monkeypatch.setenv("WDCP_SERVER_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("WDCP_SERVER_LISTEN", "localhost:0")
    command, pipe = [sys.executable, "-c", WITHOUT_THE_EXTRA], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            save_each(f"wdcp://{process.stdout.readline().split()[-1]}/run", {"value": 1})
        finally:
            process.terminate()
        log = process.stderr.read()

    assert process.returncode == 0
    assert "They need wdcp's `server` extra" in log
    assert '"token_name": "admin"' in log
    assert os.listdir(tmp_path / "store") == ["run"]
    assert wdcp.load(tmp_path / "store/run") == {"value": 1}
