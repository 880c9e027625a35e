"""Authorities and certificates made for one test, good and bad."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
)

LOOPBACK = (x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost"))


class Identity(NamedTuple):
    certificate: str
    key: str

    @property
    def flags(self):
        return "--tls-cert", self.certificate, "--tls-key", self.key

    @property
    def environment(self):
        return {"WDCP_CERT_FILE": self.certificate, "WDCP_KEY_FILE": self.key}


class Authority:
    def __init__(self, folder, name="authority"):
        self._folder, self._name, self._key = Path(folder), _name(name), _new_key()
        constraints = x509.BasicConstraints(ca=True, path_length=None)
        self.certificate = self._sign(name, self._key, constraints, (-9, 9))

    def issue(self, name, *, hosts=LOOPBACK, days=(-1, 1), key=None, password=b""):
        """Write NAME.pem and NAME.key, in place of any that are there."""
        key, path = key or _new_key(), self._folder / f"{name}.key"
        encryption = BestAvailableEncryption(password) if password else NoEncryption()
        path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption))
        return Identity(self._sign(name, key, x509.SubjectAlternativeName(hosts), days), str(path))

    def _sign(self, name, key, extension, days):
        start, end = (datetime.now(UTC) + timedelta(days=one) for one in days)
        builder = x509.CertificateBuilder(
            self._name, _name(name), key.public_key(), x509.random_serial_number(), start, end
        )
        signed = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        path = self._folder / f"{name}.pem"
        path.write_bytes(signed.public_bytes(Encoding.PEM))
        return str(path)


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _new_key():
    return ec.generate_private_key(ec.SECP256R1())
