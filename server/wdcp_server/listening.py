"""Addresses, and the certificates to listen with."""

import ipaddress
import logging
import os
import socket
from typing import NamedTuple, Self

import grpc

from wdcp.errors import UsageError
from wdcp.repository.grpc import pem

logger = logging.getLogger("wdcp.server")


class Address(NamedTuple):
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def parse(cls, flag: str, text: str) -> Self:
        host, _, port = text.rpartition(":")
        try:
            if not (port.isdecimal() and int(port) <= 65535):
                raise ValueError
            numeric = "127.0.0.1" if host == "localhost" else host.strip("[]")
            return cls(ipaddress.ip_address(numeric), int(port))
        except ValueError:
            raise UsageError(
                f"{flag} takes HOST:PORT with an IP address, like 127.0.0.1:7411, or 0.0.0.0:7411 "
                f"for every interface, not {text!r}."
            ) from None

    def check_free(self, flag: str) -> None:
        """gRPC does not say why it cannot bind."""
        family = socket.AF_INET6 if self.host.version == 6 else socket.AF_INET
        try:
            socket.create_server((str(self.host), self.port), family=family).close()
        except OSError as error:
            raise self.unusable(flag, error) from error

    def unusable(self, flag: str, error: OSError) -> UsageError:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        return UsageError(f"Cannot listen on {self}: {cause}. Choose another with {flag}.")

    def __str__(self) -> str:
        return (
            f"[{self.host}]:{self.port}" if self.host.version == 6 else f"{self.host}:{self.port}"
        )


def check_exposure(address: Address, *, tls: bool, authenticated: bool, insecure: bool) -> None:
    if insecure or address.host.is_loopback:
        return
    needs = {"--tls-cert and --tls-key": tls, "--tokens or --client-ca": authenticated}
    if lacking := [one for one in needs if not needs[one]]:
        raise UsageError(
            f"{address.host} is not a loopback address, so others could read and overwrite every "
            f"run. Add {', and '.join(lacking)}, or pass --insecure."
        )


def tls_credentials(certificate: str, key: str, client_ca: str) -> grpc.ServerCredentials:
    """The files are read for each new connection, so that renewing them needs no restart."""

    def read() -> tuple[list[tuple[bytes, bytes]], bytes | None]:
        identity = pem.read_identity(certificate, key, ("--tls-cert", "--tls-key"))
        return [identity], pem.read_authorities(client_ca, "--client-ca") if client_ca else None

    if not (certificate or key):
        raise UsageError("--client-ca needs --tls-cert and --tls-key.")
    current, problem = read(), ""

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal current, problem
        try:
            before, current, problem = current, read(), ""
        except UsageError as error:
            if problem != str(error):
                logger.error("%s The earlier certificate stays in use.", error)
            problem = str(error)
            return None
        return None if current == before else grpc.ssl_server_certificate_configuration(*current)

    first = grpc.ssl_server_certificate_configuration(*current)
    return grpc.dynamic_ssl_server_credentials(first, renewed, bool(client_ca))
