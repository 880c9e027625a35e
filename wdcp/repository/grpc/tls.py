"""Reads certificates and keys, and explains TLS failures, which gRPC reports only tersely."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from wdcp.errors import UsageError

if TYPE_CHECKING:
    from cryptography import x509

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
}
_HANG_UPS = ("closed", "reset", "broken pipe", "end of", "alert")
_CURVES = ("secp256r1", "secp384r1")


def handshake_fault(details: str, client_chain: bytes | None) -> str | None:
    """Return the fault that gRPC's error shows, or None if a retry might succeed."""
    if fault := next((fault for text, fault in _FAULTS.items() if text in details), None):
        return fault
    if client_chain and _hung_up(details):
        certificate, now = _first_certificate(client_chain), datetime.now(UTC)
        if now > certificate.not_valid_after_utc:
            return "the certificate in WDCP_CERT_FILE has expired. Get a new one"
        if now < certificate.not_valid_before_utc:
            return "the certificate in WDCP_CERT_FILE is not yet valid. Check the clock"
    return None


def connection_hint(details: str, *, tls: bool) -> str:
    """Say what to check. A server that rejects a client hangs up just like one that is dying."""
    if not _hung_up(details):
        return "Check the address, and that `wdcp-server` is running."
    if not tls:
        return "If it is running, it may speak only TLS. Write wdcps://."
    return (
        "If it is running, it may want a client certificate in WDCP_CERT_FILE and WDCP_KEY_FILE "
        "that is from its --client-ca."
    )


def read_file(path: str, setting: str) -> bytes:
    """Return a text file as UTF-8, with no byte-order mark and with Unix line ends."""
    try:
        text = Path(path).expanduser().read_text("utf-8-sig", "surrogateescape")
        return text.encode(errors="surrogateescape")
    except OSError as error:
        # Do not quote the path, because people paste the secret itself there by mistake.
        raise UsageError(f"Cannot read the file that {setting} names: {error.strerror}.") from None


def read_authorities(path: str, setting: str) -> bytes:
    data = read_file(path, setting)
    try:
        _first_certificate(data)
    except ValueError:
        raise UsageError(f"{setting}: {path} holds no certificate in PEM form.") from None
    return data


def read_identity(certificate: str, key: str, settings: tuple[str, str]) -> tuple[bytes, bytes]:
    """Return a private key and its certificate chain, after checking that gRPC can use them."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    if not (certificate and key):
        raise UsageError(f"Give both {' and '.join(settings)}, or neither.")
    chain, secret = read_authorities(certificate, settings[0]), read_file(key, settings[1])
    try:
        # The key is only compared, and validating it would slow each of a server's handshakes.
        public = load_pem_private_key(
            secret, None, unsafe_skip_rsa_key_validation=True
        ).public_key()
        if public != _first_certificate(chain).public_key():
            raise ValueError
    except TypeError:
        message = f"{settings[1]}: {key} is encrypted. Give a key without a password."
        raise UsageError(message) from None
    except (ValueError, UnsupportedAlgorithm):
        raise UsageError(f"{settings[1]}: {key} is not the PEM key of {certificate}.") from None
    # gRPC loads other kinds of key too, and then fails every handshake.
    curve = public.curve.name if isinstance(public, ec.EllipticCurvePublicKey) else None
    if not (isinstance(public, rsa.RSAPublicKey) or curve in _CURVES):
        raise UsageError(f"{settings[1]}: gRPC cannot use {key}. Give an RSA or P-256 key.")
    return secret, chain


def _first_certificate(pem: bytes) -> "x509.Certificate":
    from cryptography import x509  # It is slow to import, and only TLS needs it.

    return x509.load_pem_x509_certificate(pem)


def _hung_up(details: str) -> bool:
    return "failed to connect" in details and any(one in details.lower() for one in _HANG_UPS)
