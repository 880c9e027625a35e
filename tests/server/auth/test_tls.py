"""TLS and mutual TLS. A fault that gRPC names fails at once, and a hang-up is an outage."""

import codecs
import os
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

import wdcp
from benchmarks.servers import Server
from tests.helpers import steps
from tests.server.certificates import Authority
from wdcp.errors import AccessError, UnavailableError, UsageError
from wdcp.repository.url import open_repository
from wdcp_server.auth.tls import tls_credentials

EXPIRED, EARLY = {"days": (-2, -1)}, {"days": (1, 2)}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def shared(authority, tmp_path_factory):
    flags = *authority.issue("server").flags, "--client-ca", authority.certificate
    with Server(tmp_path_factory.mktemp("store"), *flags) as running:
        yield running


@pytest.fixture
def mutual(shared, authority, monkeypatch):
    """A server that wants client certificates, with good ones on both sides."""
    authority.issue("server")
    monkeypatch.setenv("WDCP_CA_FILE", authority.certificate)
    present(authority.issue("client"), monkeypatch)
    return shared


def present(identity, monkeypatch):
    for name, value in identity.environment.items():
        monkeypatch.setenv(name, value)


def one_call(url):
    """It is not retried, so an error here is the very first."""
    with closing(open_repository(url)) as repository:
        return repository.head()


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_files_from_other_editors_pass(mutual, authority, monkeypatch, tmp_path, line_end):
    for name in ("WDCP_CA_FILE", "WDCP_CERT_FILE", "WDCP_KEY_FILE"):
        text = Path(os.environ[name]).read_bytes().replace(b"\n", line_end)
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + text)
        monkeypatch.setenv(name, str(tmp_path / name))

    assert one_call(mutual.url("new")).catalog.number == 0


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_good_certificates_pass(mutual, authority, monkeypatch, host):
    present(authority.issue("rsa", key=rsa.generate_private_key(65537, 2048)), monkeypatch)
    assert one_call(mutual.url("new").replace("127.0.0.1", host)).catalog.number == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (EXPIRED, "its certificate has expired"),
        (EARLY, "is not valid yet"),
        ({"hosts": [x509.DNSName("other.invalid")]}, "its certificate is for another host"),
    ],
)
def test_a_bad_server_certificate_is_named_and_renewed_live(mutual, authority, fault, cause):
    authority.issue("server", **fault)
    with pytest.raises(AccessError, match=cause):
        one_call(mutual.url("new"))
    authority.issue("server")
    one_call(mutual.url("new"))


@pytest.mark.parametrize("trusts_another", [True, False])
def test_an_untrusted_server_certificate_is_named(mutual, monkeypatch, tmp_path, trusts_another):
    monkeypatch.setenv("WDCP_CA_FILE", Authority(tmp_path).certificate if trusts_another else "")
    with pytest.raises(AccessError, match=r"its certificate is not trusted.*WDCP_CA_FILE"):
        one_call(mutual.url("new"))


@pytest.mark.parametrize(("fault", "cause"), [(EXPIRED, "has expired"), (EARLY, "not yet valid")])
def test_a_client_certificate_that_is_out_of_date_is_named(mutual, authority, fault, cause):
    authority.issue("client", **fault)
    with pytest.raises(AccessError, match=f"WDCP_CERT_FILE.*{cause}"):
        one_call(mutual.url("new"))


@pytest.mark.parametrize("issuer", ["authority", "another"])
def test_an_untrusted_client_certificate_gets_a_hint(mutual, monkeypatch, tmp_path, issuer):
    present(Authority(tmp_path, issuer).issue("client"), monkeypatch)
    with pytest.raises(UnavailableError, match=r"WDCP_CERT_FILE.*from its --client-ca"):
        one_call(mutual.url("new"))


def test_a_missing_client_certificate_gets_a_hint(mutual, monkeypatch):
    monkeypatch.delenv("WDCP_CERT_FILE")
    with pytest.raises(UsageError, match="both WDCP_CERT_FILE and WDCP_KEY_FILE"):
        one_call(mutual.url("new"))
    monkeypatch.delenv("WDCP_KEY_FILE")
    with pytest.raises(UnavailableError, match="want a client certificate"):
        one_call(mutual.url("new"))


def test_the_wrong_scheme_is_named(mutual, server):
    with pytest.raises(UnavailableError, match="Write wdcps://"):
        one_call(f"wdcp://{mutual.address}/new")
    with pytest.raises(AccessError, match="does not speak TLS"):
        one_call(f"wdcps://{server.address}/new")


@pytest.mark.parametrize("name", ["WDCP_CA_FILE", "WDCP_CERT_FILE", "WDCP_KEY_FILE"])
@pytest.mark.parametrize("file", ["missing", "junk"])
def test_a_clients_bad_file_is_named(mutual, monkeypatch, tmp_path, name, file):
    (tmp_path / "junk").write_text("junk")
    monkeypatch.setenv(name, str(tmp_path / file))
    with pytest.raises(UsageError, match=name):
        one_call(mutual.url("new"))


def test_a_half_renewed_certificate_leaves_the_earlier_one_in_use(authority, caplog):
    identity, bare = authority.issue("halved"), grpc.server(ThreadPoolExecutor(1))
    port = bare.add_secure_port("127.0.0.1:0", tls_credentials(*identity, ""))
    bare.start()
    try:
        Path(identity.key).write_text("")
        context = ssl.create_default_context(cafile=authority.certificate)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        for _ in range(2):
            plain = socket.create_connection(("127.0.0.1", port))
            context.wrap_socket(plain, server_hostname="localhost").close()
        with pytest.raises(UnavailableError, match="Write wdcps://"):
            one_call(f"wdcp://127.0.0.1:{port}/new")
    finally:
        bare.stop(0).wait()
    assert caplog.text.count("The earlier certificate stays in use") == 1


@pytest.mark.slow
def test_a_trainer_outlasts_a_restart_and_takes_up_its_renewed_certificate(
    mutual, authority, monkeypatch, tmp_path
):
    first, state = Authority(tmp_path), {"weights": np.zeros(4)}
    present(first.issue("client"), monkeypatch)
    flags = *authority.issue("server").flags, "--client-ca", first.certificate
    with (
        Server(tmp_path / "store", *flags) as own,
        wdcp.Checkpointer(own.url("long"), state) as checkpoints,
        closing(open_repository(own.url("long"))) as reader,
    ):
        checkpoints.save(1).result()
        reader.head()
        own.kill()
        saving = checkpoints.save(2)
        for _ in ("dropped", "refused"):
            with pytest.raises(UnavailableError):
                reader.head()
        Authority(tmp_path).issue("client")  # The first authority is no longer trusted.
        own.start()
        saving.result()
        assert steps(own.url("long")) == [1, 2]


@contextmanager
def hanging_up(after):
    """A front for a server that is down. It yields its address and the connections it took."""
    taken = []

    def serve():
        with suppress(OSError):
            while True:
                connection = listener.accept()[0]
                taken.append(connection)
                with connection, suppress(OSError):
                    after(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", taken
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("when", ["at once", "after the handshake"])
def test_a_proxy_that_hangs_up_is_an_outage(mutual, authority, when):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate)
    context.verify_mode, context.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_DEFAULT
    context.set_alpn_protocols(["h2"])
    context.load_cert_chain(*authority.issue("proxy"))

    def after(connection):
        if when != "at once":
            context.wrap_socket(connection, server_side=True).close()

    with hanging_up(after) as (address, taken), pytest.raises(UnavailableError):
        one_call(f"wdcps://{address}/new")
    assert taken


@pytest.mark.parametrize(
    "make_key",
    [ed25519.Ed25519PrivateKey.generate, lambda: ec.generate_private_key(ec.SECP521R1())],
)
def test_a_clients_key_that_grpc_cannot_use_is_refused(mutual, authority, make_key):
    authority.issue("client", key=make_key())
    with pytest.raises(UsageError, match=r"WDCP_KEY_FILE.*Give an RSA or P-256 key"):
        one_call(mutual.url("new"))


def test_p384_keys_pass_on_both_sides(mutual, authority):
    for side in ("client", "server"):
        authority.issue(side, key=ec.generate_private_key(ec.SECP384R1()))
    assert one_call(mutual.url("new")).catalog.number == 0
