"""Why a connection to a server failed, when TLS is to blame and trying again would not help."""

import re
import socket
import ssl
from enum import Enum, auto

from wdcp.repository.grpc import pem

_PROBE_SECONDS = 2
# What gRPC reports of a failed handshake, and what to tell the user.
_REPORTS = {
    "certificate (has expired|is not yet valid)": (
        "its certificate has expired, or is not valid yet. Have it renewed, or check the clock"
    ),
    "not in peer certificate|Hostname Verification": (
        "its certificate is for another host. Use a name that the certificate lists"
    ),
    "CERTIFICATE_VERIFY_FAILED|certificate signature failure": (
        "its certificate is not trusted. Name its authority's certificate in WDCP_CA_FILE"
    ),
    "WRONG_VERSION_NUMBER": "it does not speak TLS. Write wdcp://, or start it with --tls-cert",
}
_HUNG_UP = re.compile("failed to connect.*(closed|reset|broken pipe|end of|alert)", re.I | re.S)


class _Outcome(Enum):
    ACCEPTED = auto()
    # It answered in TLS, and hung up once it had seen our certificate, or that we have none.
    REFUSED = auto()
    UNKNOWN = auto()


def problem(address: str, report: str, *, tls: bool, identity: tuple[str, str]) -> str | None:
    """None for what may be a passing outage. The identity is two paths, which may be empty."""
    for pattern, cause in _REPORTS.items() if tls else ():
        if re.search(pattern, report):
            return cause
    if not _HUNG_UP.search(report):
        return None
    if not tls:
        speaks_tls = _shake_hands(address, identity) is not _Outcome.UNKNOWN
        return "it speaks only TLS. Write wdcps://" if speaks_tls else None
    # A server that died in the middle of one handshake will not get that far in the next.
    if not all(_shake_hands(address, identity) is _Outcome.REFUSED for _ in range(2)):
        return None
    if not all(identity):
        return "it wants a client certificate. Set WDCP_CERT_FILE and WDCP_KEY_FILE"
    if fault := pem.client_fault(*identity):
        return f"it refuses the certificate in WDCP_CERT_FILE ({fault}). Get a new one"
    return "it does not trust the certificate in WDCP_CERT_FILE. Get one from its --client-ca"


def _shake_hands(address: str, identity: tuple[str, str]) -> _Outcome:
    """A gRPC server hangs up on a client without a reason, so see at what point it does."""
    context = pem.unverifying_client()  # Nothing is sent after the handshake.
    # Up to this version, a handshake finishes only if the server accepts the client.
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["h2"])
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:
        if all(identity):
            pem.load_identity(context, *identity)
        with (
            socket.create_connection((host, int(port)), _PROBE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False) as tls,
        ):
            try:
                tls.do_handshake()
            except (ssl.SSLError, ConnectionError):
                return _Outcome.REFUSED if tls.cipher() else _Outcome.UNKNOWN
    except (OSError, ValueError):
        return _Outcome.UNKNOWN
    return _Outcome.ACCEPTED
