"""A client's token and certificates, from the environment or the files that it names."""

import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import grpc

from wdcp.errors import UsageError
from wdcp.repository import pem

_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{1,512}")
_IDENTITY = ("WDCP_CERT_FILE", "WDCP_KEY_FILE")
# What gRPC reports of a failed handshake, and what to tell the user.
_TLS_PROBLEMS = {
    "has expired|not yet valid": "its certificate has expired, or is not valid yet. Renew it",
    "not in peer certificate|hostname verification": (
        "its certificate is for another host. Use a name that the certificate lists"
    ),
    "CERTIFICATE_VERIFY_FAILED": (
        "its certificate is not trusted. Name its authority's certificate in WDCP_CA_FILE"
    ),
    "WRONG_VERSION_NUMBER": "it does not speak TLS. Write wdcp://, or start it with --tls-cert",
    "ALERT_CERTIFICATE_REQUIRED": (
        "it wants a client certificate. Set WDCP_CERT_FILE and WDCP_KEY_FILE"
    ),
    "ALERT_CERTIFICATE_EXPIRED": "it says that the certificate in WDCP_CERT_FILE has expired",
    "ALERT_(UNKNOWN_CA|BAD_CERTIFICATE|DECRYPT_ERROR)": (
        "it does not trust the certificate in WDCP_CERT_FILE"
    ),
}


@dataclass(frozen=True)
class Credentials:
    tls: grpc.ChannelCredentials | None
    token: str = field(repr=False)
    token_file: str

    @classmethod
    def from_environment(cls, *, tls: bool) -> Self:
        token, file = (os.environ.get(name, "") for name in ("WDCP_TOKEN", "WDCP_TOKEN_FILE"))
        if token and file:
            raise UsageError("Both WDCP_TOKEN and WDCP_TOKEN_FILE are set. Unset one.")
        return cls(_tls() if tls else None, token and _checked(token, "WDCP_TOKEN"), file)

    def channel(self, address: str, options: Mapping[str, int]) -> grpc.Channel:
        if self.tls:
            return grpc.secure_channel(address, self.tls, list(options.items()))
        return grpc.insecure_channel(address, list(options.items()))

    def token_for(self, address: str) -> str:
        """A file is read for each call, so that a running job's token can be replaced."""
        if not self._is_private(address):
            return ""
        if not self.token_file:
            return self.token
        text = pem.read_file(self.token_file, "WDCP_TOKEN_FILE").decode(errors="replace")
        return _checked(text, "The file that WDCP_TOKEN_FILE names")

    def token_advice(self, address: str) -> str:
        if not self._is_private(address):
            return "A token is sent to another machine only over wdcps://."
        if self.token or self.token_file:
            return "Ask the server's operator for a new one."
        return "Set WDCP_TOKEN, or WDCP_TOKEN_FILE."

    def tls_problem(self, address: str, details: str) -> str | None:
        for report, problem in _TLS_PROBLEMS.items() if self.tls else ():
            if re.search(report, details, re.IGNORECASE):
                return f"Cannot use the wdcp server at {address}: {problem}."
        return None

    @property
    def also_check(self) -> str:
        return "" if self.tls else ". If it has TLS, write wdcps://"

    def _is_private(self, address: str) -> bool:
        return bool(self.tls) or is_loopback(address.rpartition(":")[0])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _checked(text: str, source: str) -> str:
    """gRPC would quote a malformed header in its error."""
    if not _TOKEN.fullmatch(token := text.strip()):
        raise UsageError(f"{source} must hold just a token, as `wdcp-token` printed it.")
    return token


def _tls() -> grpc.ChannelCredentials:
    file = os.environ.get("WDCP_CA_FILE")
    authorities = pem.read_authorities(file, "WDCP_CA_FILE") if file else None
    certificate, key = (os.environ.get(name, "") for name in _IDENTITY)
    identity = pem.read_identity(certificate, key, _IDENTITY) if certificate or key else ()
    return grpc.ssl_channel_credentials(authorities, *identity)
