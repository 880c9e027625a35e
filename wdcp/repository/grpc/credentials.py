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
from wdcp.repository.grpc.tls import read_authorities, read_file, read_identity

_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{1,512}")
_IDENTITY = ("WDCP_CERT_FILE", "WDCP_KEY_FILE")


class _TokenFile:
    """A token file that is read for each call, so that a running job's token can be replaced."""

    def __init__(self, path: str) -> None:
        self._path, self._last = path, ""

    def read(self) -> str:
        try:
            text = read_file(self._path, "WDCP_TOKEN_FILE").decode(errors="replace")
            self._last = _checked(text, "The file that WDCP_TOKEN_FILE names")
        except UsageError:
            # A file that is being replaced is empty or gone for a moment.
            if not self._last:
                raise
        return self._last


@dataclass(frozen=True)
class Credentials:
    # The authorities, key and chain, in the order that gRPC takes them. Empty without TLS.
    tls: tuple[bytes | None, ...] = field(repr=False)
    tls_files: tuple[str, ...]
    token: str = field(repr=False)
    token_file: _TokenFile | None

    @classmethod
    def from_environment(cls, *, tls: bool) -> Self:
        token, file = os.environ.get("WDCP_TOKEN", ""), _path("WDCP_TOKEN_FILE")
        if token and file:
            raise UsageError("Both WDCP_TOKEN and WDCP_TOKEN_FILE are set. Unset one.")
        files = tuple(map(_path, ("WDCP_CA_FILE", *_IDENTITY)))
        certificates = _read_certificates(*files) if tls else ()
        token_file = _TokenFile(file) if file else None
        return cls(certificates, files, token and _checked(token, "WDCP_TOKEN"), token_file)

    @property
    def chain(self) -> bytes | None:
        """The client's own certificate chain, if it has one."""
        return self.tls[2] if len(self.tls) > 2 else None

    def renewed(self) -> Self:
        """Reread the certificate files, but keep the old contents if the files are invalid."""
        with suppress(UsageError):
            if self.tls:
                return replace(self, tls=_read_certificates(*self.tls_files))
        return self

    def channel(self, address: str, options: Mapping[str, int]) -> grpc.Channel:
        if self.tls:
            credentials = grpc.ssl_channel_credentials(*self.tls)
            return grpc.secure_channel(address, credentials, list(options.items()))
        return grpc.insecure_channel(address, list(options.items()))

    def token_for(self, address: str) -> str:
        if not self._is_private(address):
            return ""
        return self.token_file.read() if self.token_file else self.token

    def token_hint(self, address: str) -> str:
        if not self._is_private(address):
            return "A token is sent to another machine only over wdcps://."
        if self.token or self.token_file:
            return "Ask the server's operator for a new one."
        return "Set WDCP_TOKEN, or WDCP_TOKEN_FILE."

    def _is_private(self, address: str) -> bool:
        """Whether a token sent to this address is hidden from the network."""
        host = address.rpartition(":")[0].strip("[]")
        with suppress(ValueError):
            return bool(self.tls) or ipaddress.ip_address(host).is_loopback
        return host == "localhost"


def _read_certificates(authorities: str, certificate: str, key: str) -> tuple[bytes | None, ...]:
    trusted = read_authorities(authorities, "WDCP_CA_FILE") if authorities else None
    return trusted, *(read_identity(certificate, key, _IDENTITY) if certificate or key else ())


def _path(variable: str) -> str:
    """Return a variable's path as absolute, since the job may later change its directory."""
    path = os.environ.get(variable, "")
    return path and os.path.abspath(os.path.expanduser(path))


def _checked(text: str, source: str) -> str:
    """Validate a token here, because gRPC would quote a malformed one in its error."""
    if not _TOKEN.fullmatch(token := text.strip()):
        raise UsageError(f"{source} must hold just a token, as `wdcp-token` printed it, in UTF-8.")
    return token
