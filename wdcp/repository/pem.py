"""Certificates and keys, checked as they are read, since gRPC would not say what is wrong."""

import ssl
from pathlib import Path
from typing import NoReturn

from wdcp.errors import UsageError


def read_file(path: str, setting: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        # Its value is left out, because people put the secret itself there.
        raise UsageError(f"Cannot read the file that {setting} names: {error.strerror}.") from None


def read_authorities(path: str, setting: str) -> bytes:
    data = read_file(path, setting)
    try:
        _context().load_verify_locations(Path(path).expanduser())
    except OSError:
        raise UsageError(f"{setting}: {path} holds no certificate in PEM form.") from None
    return data


def read_identity(certificate: str, key: str, settings: tuple[str, str]) -> tuple[bytes, bytes]:
    """A private key and its chain of certificates, in the order that gRPC takes them."""
    if not (certificate and key):
        raise UsageError(f"Give both {' and '.join(settings)}, or neither.")
    chain, secret = read_authorities(certificate, settings[0]), read_file(key, settings[1])

    def refuse_password() -> NoReturn:
        raise UsageError(f"{settings[1]}: {key} is encrypted. Give a key without a password.")

    try:
        paths = Path(certificate).expanduser(), Path(key).expanduser()
        _context().load_cert_chain(*paths, refuse_password)
    except OSError:
        raise UsageError(f"{settings[1]}: {key} is not the PEM key of {certificate}.") from None
    return secret, chain


def _context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
