"""A client's token and certificates, from the environment or the files that it names."""

import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import grpc

from wdcp.errors import UsageError
from wdcp.repository.grpc import handshakes, pem

_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{1,512}")
_IDENTITY = ("WDCP_CERT_FILE", "WDCP_KEY_FILE")


@dataclass(frozen=True)
class _Certificates:
    authorities_file: str
    identity_files: tuple[str, str]
    # In the order that gRPC takes them.
    contents: tuple[bytes | None, ...] = field(repr=False)

    @classmethod
    def read(cls, authorities: str, identity: tuple[str, str]) -> Self:
        trusted = pem.read_authorities(authorities, "WDCP_CA_FILE") if authorities else None
        own = pem.read_identity(*identity, _IDENTITY) if any(identity) else ()
        return cls(authorities, identity, (trusted, *own))


class _TokenFile:
    """It is read for each call, so that a running job's token can be replaced."""

    def __init__(self, path: str) -> None:
        self._path, self._last = path, ""

    def read(self) -> str:
        try:
            text = pem.read_file(self._path, "WDCP_TOKEN_FILE").decode(errors="replace")
            self._last = _checked(text, "The file that WDCP_TOKEN_FILE names")
        except UsageError:
            # A file that is being replaced is empty or gone for a moment.
            if not self._last:
                raise
        return self._last


@dataclass(frozen=True)
class Credentials:
    tls: _Certificates | None
    token: str = field(repr=False)
    token_file: _TokenFile | None

    @classmethod
    def from_environment(cls, *, tls: bool) -> Self:
        token, file = os.environ.get("WDCP_TOKEN", ""), _path("WDCP_TOKEN_FILE")
        if token and file:
            raise UsageError("Both WDCP_TOKEN and WDCP_TOKEN_FILE are set. Unset one.")
        authorities, certificate, key = map(_path, ("WDCP_CA_FILE", *_IDENTITY))
        certificates = _Certificates.read(authorities, (certificate, key)) if tls else None
        token_file = _TokenFile(file) if file else None
        return cls(certificates, token and _checked(token, "WDCP_TOKEN"), token_file)

    def renewed(self) -> Self:
        """With the certificates that the files now hold, unless they are half replaced."""
        with suppress(UsageError):
            if tls := self.tls:
                return replace(self, tls=tls.read(tls.authorities_file, tls.identity_files))
        return self

    def channel(self, address: str, options: Mapping[str, int]) -> grpc.Channel:
        if self.tls:
            credentials = grpc.ssl_channel_credentials(*self.tls.contents)
            return grpc.secure_channel(address, credentials, list(options.items()))
        return grpc.insecure_channel(address, list(options.items()))

    def token_for(self, address: str) -> str:
        if not self._is_private(address):
            return ""
        return self.token_file.read() if self.token_file else self.token

    def token_advice(self, address: str) -> str:
        if not self._is_private(address):
            return "A token is sent to another machine only over wdcps://."
        if self.token or self.token_file:
            return "Ask the server's operator for a new one."
        return "Set WDCP_TOKEN, or WDCP_TOKEN_FILE."

    def tls_problem(self, address: str, details: str) -> str | None:
        identity = self.tls.identity_files if self.tls else ("", "")
        return handshakes.problem(address, details, tls=bool(self.tls), identity=identity)

    def _is_private(self, address: str) -> bool:
        return bool(self.tls) or _is_loopback(address.rpartition(":")[0])


def _path(variable: str) -> str:
    """These files are read again later, when the job may have changed its folder."""
    path = os.environ.get(variable, "")
    return path and os.path.abspath(os.path.expanduser(path))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _checked(text: str, source: str) -> str:
    """gRPC would quote a malformed header in its error."""
    if not _TOKEN.fullmatch(token := text.strip()):
        raise UsageError(f"{source} must hold just a token, as `wdcp-token` printed it.")
    return token
