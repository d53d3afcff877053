"""A throw-away certificate authority for one cluster."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

PEM = serialization.Encoding.PEM
MONTH = 30 * 86400


def key_pem(key):
    key_format = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(PEM, key_format, serialization.NoEncryption()).decode()


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def subject(common_name, group=None):
    groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group)] if group else []
    return x509.Name([*groups, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


class Authority:
    def __init__(self, key=None):
        self._key = key or new_key()
        self.key = key_pem(self._key)
        self._name = subject("gpunode lab")
        self.certificate = self._sign(self._name, self._key, x509.BasicConstraints(True, None))

    @classmethod
    def load(cls, directory):
        """The authority of the cluster that keeps its files in this directory."""
        return cls(serialization.load_pem_private_key((directory / "ca.key").read_bytes(), None))

    def issue(self, common_name, group=None, addresses=(), seconds=MONTH):
        """A certificate and its key in one PEM text, as kubelet keeps its own."""
        key = new_key()
        extensions = [x509.BasicConstraints(False, None)]
        if addresses:
            names = [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
            extensions.append(x509.SubjectAlternativeName(names))
        return self._sign(subject(common_name, group), key, *extensions, seconds=seconds) + key_pem(
            key
        )

    def issue_node(self, name, seconds=MONTH):
        return self.issue(f"system:node:{name}", "system:nodes", seconds=seconds)

    def _sign(self, name, key, *extensions, seconds=MONTH):
        now = datetime.datetime.now(datetime.timezone.utc)
        builder = (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + datetime.timedelta(seconds=seconds))
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM).decode()
