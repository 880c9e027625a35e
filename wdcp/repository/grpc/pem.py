"""Certificates and keys, checked as they are read, since gRPC would not say what is wrong."""

import base64
import re
import ssl
from contextlib import suppress
from pathlib import Path

from wdcp.errors import UsageError

_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]*)")
# The identifiers of Ed25519, Ed448 and P-521. gRPC loads such keys, and then fails each handshake.
_UNUSABLE = re.compile(rb"\x06\x03\x2b\x65[\x70\x71]|\x06\x05\x2b\x81\x04\x00\x23")


def read_file(path: str, setting: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        # Its value is left out, because people put the secret itself there.
        raise UsageError(f"Cannot read the file that {setting} names: {error.strerror}.") from None


def read_authorities(path: str, setting: str) -> bytes:
    data = read_file(path, setting)
    try:
        unverifying_client().load_verify_locations(Path(path).expanduser())
    except OSError:
        raise UsageError(f"{setting}: {path} holds no certificate in PEM form.") from None
    return data


def read_identity(certificate: str, key: str, settings: tuple[str, str]) -> tuple[bytes, bytes]:
    """A private key and its chain of certificates, in the order that gRPC takes them."""
    if not (certificate and key):
        raise UsageError(f"Give both {' and '.join(settings)}, or neither.")
    chain, secret = read_authorities(certificate, settings[0]), read_file(key, settings[1])
    if b"ENCRYPTED" in secret:
        raise UsageError(f"{settings[1]}: {key} is encrypted. Give a key without a password.")
    try:
        load_identity(unverifying_client(), certificate, key)
        encoded = base64.b64decode(b"".join(_KEY.findall(secret)[:1]))
    except (OSError, ValueError):
        raise UsageError(f"{settings[1]}: {key} is not the PEM key of {certificate}.") from None
    if _UNUSABLE.search(encoded):
        raise UsageError(f"{settings[1]}: gRPC cannot use {key}. Give an RSA or P-256 key.")
    return secret, chain


def load_identity(context: ssl.SSLContext, certificate: str, key: str) -> None:
    # Without any password, OpenSSL would prompt for one.
    context.load_cert_chain(Path(certificate).expanduser(), Path(key).expanduser(), password="")


def client_fault(certificate: str, key: str) -> str | None:
    """What even a server that trusted this certificate would object to, such as its dates."""
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), unverifying_client()
    server.verify_mode, server.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_X509_PARTIAL_CHAIN
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        server.load_verify_locations(Path(certificate).expanduser())
        for context in (server, client):
            load_identity(context, certificate, key)
        for side in 2 * [client.wrap_bio(back, there), server.wrap_bio(there, back, True)]:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except OSError as error:
        return getattr(error, "verify_message", None)
    return None


def unverifying_client() -> ssl.SSLContext:
    """For looking into certificates and handshakes, and never for data."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
