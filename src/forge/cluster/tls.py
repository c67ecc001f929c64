"""Mutual TLS between hosts. One file is the secret: each process signs a certificate of its own with it."""

import ipaddress
import os
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from forge.config.paths import expanded
from forge.errors import InputError

_VALID_FOR = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)
_AUTHORITY = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Forge authority")])


class Authority:
    """Whoever can read the file can run code on every host that trusts it."""

    def __init__(self, path: str) -> None:
        """Read the file, or make it if there is none."""
        self.path = expanded(path).absolute()
        try:
            if not self.path.exists():
                _create(self.path)
            status, pem = self.path.stat(), self.path.read_bytes()
            key, self.certificate = serialization.load_pem_private_key(pem, None), x509.load_pem_x509_certificate(pem)
        except OSError as error:
            raise InputError(f"the TLS authority {self.path} cannot be used: {error.strerror}") from None
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InputError(f"{self.path} is not a TLS authority of Forge's; name another file, and Forge makes one")
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise InputError(f"the TLS authority {self.path} must be yours, and yours alone: chmod 600 {self.path}")
        self.key = key


class Identity:
    """A key and a certificate for one address. They are in memory alone, and go when this process does."""

    def __init__(self, authority: Authority, address: str = "127.0.0.1") -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [x509.ExtendedKeyUsageOID.SERVER_AUTH, x509.ExtendedKeyUsageOID.CLIENT_AUTH]
        certificate = (
            _builder(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Forge host")]), key)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), False)
            .add_extension(x509.ExtendedKeyUsage(uses), False)
            .sign(authority.key, hashes.SHA256())
        )
        self._trusted = _MemoryFile(authority.certificate.public_bytes(serialization.Encoding.PEM))
        self._own = _MemoryFile(_pem(key, certificate))

    def environment(self) -> dict[str, str]:
        """Has Monarch use it, in this process and its children."""
        own, trusted = self._own.path, self._trusted.path
        return {"HYPERACTOR_TLS_CA": trusted, "HYPERACTOR_TLS_CERT": own, "HYPERACTOR_TLS_KEY": own}

    def context(self, server: bool) -> ssl.SSLContext:
        """Each end demands a certificate from the authority. That is what makes a peer trusted, not its name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_verify_locations(self._trusted.path)
        context.load_cert_chain(self._own.path)
        return context


class _MemoryFile:
    """A file in memory. Only processes of the same user can open its path."""

    def __init__(self, content: bytes) -> None:
        self._file = os.fdopen(os.memfd_create("forge-tls"), "wb", buffering=0)
        os.fchmod(self._file.fileno(), 0o600)
        self._file.write(content)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"


def _create(path: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _builder(_AUTHORITY, key).add_extension(x509.BasicConstraints(True, 0), True).sign(key, hashes.SHA256())
    )
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    # Hosts that share a home may all get here at once. A link is whole, and only the first one is made.
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
        file.write(_pem(key, certificate))
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)


def _builder(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    serial = x509.random_serial_number()
    return x509.CertificateBuilder(_AUTHORITY, subject, key.public_key(), serial, now - _CLOCK_SKEW, now + _VALID_FOR)


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
