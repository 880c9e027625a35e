"""Reads certificates and keys, and explains TLS failures, which gRPC reports only tersely."""

import ssl
from pathlib import Path

from wdcp.errors import UsageError

_OUT_OF_DATE = "its certificate has expired, or is not valid yet. Renew it, or check the clock"
_WRONG_HOST = "its certificate is for another host. Use a name that the certificate lists"
_UNTRUSTED = "its certificate is not trusted. Name its authority's certificate in WDCP_CA_FILE"
# Text in gRPC's error, and the lasting fault that it shows. The first match applies.
_FAULTS = {
    "certificate has expired": _OUT_OF_DATE,
    "certificate is not yet valid": _OUT_OF_DATE,
    "not in peer certificate": _WRONG_HOST,
    "Hostname Verification": _WRONG_HOST,
    "CERTIFICATE_VERIFY_FAILED": _UNTRUSTED,
    "certificate signature failure": _UNTRUSTED,
    "WRONG_VERSION_NUMBER": "it does not speak TLS. Write wdcp://, or start it with --tls-cert",
    "NO_COMMON_SIGNATURE_ALGORITHMS": "gRPC cannot use WDCP_KEY_FILE. Give an RSA or P-256 key",
}
_HANG_UPS = ("closed", "reset", "broken pipe", "end of", "alert")


def handshake_fault(details: str) -> str | None:
    """Return the fault that gRPC's error shows, or None if a retry might succeed."""
    return next((fault for text, fault in _FAULTS.items() if text in details), None)


def connection_hint(details: str, *, tls: bool) -> str:
    """Say what to check. A server that rejects a client hangs up just like one that is dying."""
    if "failed to connect" not in details or not any(one in details.lower() for one in _HANG_UPS):
        return "Check the address, and that `wdcp-server` is running."
    if not tls:
        return "If it is running, it may speak only TLS. Write wdcps://."
    return (
        "If it is running, it may want a client certificate in WDCP_CERT_FILE and WDCP_KEY_FILE "
        "that is in date and from its --client-ca, or its own key may not be RSA, P-256 or P-384."
    )


def read_file(path: str, setting: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        # Do not quote the path, because people paste the secret itself there by mistake.
        raise UsageError(f"Cannot read the file that {setting} names: {error.strerror}.") from None


def read_authorities(path: str, setting: str) -> bytes:
    data = read_file(path, setting)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(Path(path).expanduser())
    except OSError:
        raise UsageError(f"{setting}: {path} holds no certificate in PEM form.") from None
    return data


def read_identity(certificate: str, key: str, settings: tuple[str, str]) -> tuple[bytes, bytes]:
    """Return a private key and its certificate chain, after checking that they match."""
    if not (certificate and key):
        raise UsageError(f"Give both {' and '.join(settings)}, or neither.")
    chain, secret = read_authorities(certificate, settings[0]), read_file(key, settings[1])
    if b"ENCRYPTED" in secret:
        raise UsageError(f"{settings[1]}: {key} is encrypted. Give a key without a password.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        # The empty password keeps OpenSSL from prompting for one.
        context.load_cert_chain(Path(certificate).expanduser(), Path(key).expanduser(), password="")
    except (OSError, ValueError):
        raise UsageError(f"{settings[1]}: {key} is not the PEM key of {certificate}.") from None
    return secret, chain
