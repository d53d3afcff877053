"""Loads kubelet's credentials. They are read again for each use, since kubelet rotates them."""

import base64
import posixpath
import re
import socket
import ssl
import tempfile
from dataclasses import dataclass, field
from typing import Any

from gpunode.kubelet.discovery import find_kubelet
from gpunode.kubelet.layouts import KUBECONFIGS
from gpunode.util import goyaml
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root
from gpunode.util.yamlfile import read_bytes

PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.+?)-----END CERTIFICATE-----", re.S)
# This matches a node's name in DER: the commonName OID, a string tag, and a length of one or two
# bytes. The ssl module shows only the subject of a peer's certificate, and a library that parses
# our own would need native code.
NODE_COMMON_NAME = re.compile(rb"\x06\x03\x55\x04\x03[\x0c\x13]\x81?(.)(system:node:.+)", re.S)


class CredentialsError(GpunodeError):
    """There is no kubeconfig, or it cannot be used."""


@dataclass(frozen=True)
class Credentials:
    """The API server's address, and the identity with which to call it."""

    server: str
    node_name: str
    tls: ssl.SSLContext
    tls_server_name: str | None = None
    proxy: str | None = None
    token: str | None = field(default=None, repr=False)


def load_credentials(root: Root, chosen: str | None) -> Credentials:
    """Loads the `chosen` kubeconfig, or otherwise kubelet's. Raises CredentialsError."""
    path = chosen or find_kubelet(root).kubeconfig or next(filter(root.exists, KUBECONFIGS), None)
    if path is None:
        raise CredentialsError(
            f"kubelet has no kubeconfig at {KUBECONFIGS[0]} or any other known path"
        )
    try:
        return _Kubeconfig(root, path).credentials()
    except (OSError, ValueError) as error:
        raise CredentialsError(f"{path}: {describe(error)}") from None


def node_name_in(certificate_pem: bytes) -> str | None:
    """Returns the node name in a kubelet's client certificate, or None if it has none."""
    block = PEM_CERTIFICATE.search(certificate_pem)
    name = block and NODE_COMMON_NAME.search(base64.b64decode(block[1]))
    return name[2][: ord(name[1])].decode().removeprefix("system:node:") if name else None


class _Kubeconfig:
    """A kubeconfig file, read as kubelet reads it."""

    def __init__(self, root: Root, path: str) -> None:
        self._root = root
        self._path = path
        file = root.path(path)
        self._document = goyaml.to_python(goyaml.first_document(read_bytes(file), file))

    def credentials(self) -> Credentials:
        context = self._named("context", _text(self._document, "current-context"))
        cluster = self._named("cluster", _text(context, "cluster"))
        user = self._named("user", _text(context, "user"))
        server = _text(cluster, "server") or ""
        if not server.startswith("https://"):
            raise ValueError("the cluster's server is not an https:// address")

        certificate = self._inline_or_file(user, "client-certificate")
        token = _text(user, "token") or self._file(user, "tokenFile").decode().strip()
        if not certificate and not token:
            raise ValueError("the user has no client certificate or token (exec is not supported)")
        if not re.fullmatch(r"[!-~]*", token):
            raise ValueError("the token contains spaces or control characters")
        tls = self._tls_context(cluster)
        if certificate:
            self._load_client_certificate(
                tls, certificate + b"\n" + self._inline_or_file(user, "client-key")
            )
        return Credentials(
            server=server,
            node_name=node_name_in(certificate) or socket.gethostname().lower(),
            tls=tls,
            tls_server_name=_text(cluster, "tls-server-name"),
            proxy=_text(cluster, "proxy-url"),
            token=token or None,
        )

    def _named(self, kind: str, name: str | None) -> Any:
        """Returns the cluster, user or context of that name or, without a name, the only one."""
        listed = _child(self._document, f"{kind}s")
        entries = listed if isinstance(listed, list) else []
        for entry in entries:
            if _text(entry, "name") == name or (not name and len(entries) == 1):
                return _child(entry, kind)
        raise ValueError(f"has no {kind} named {name!r}" if name else f"names no {kind}")

    def _tls_context(self, cluster: Any) -> ssl.SSLContext:
        # From Python 3.13, create_default_context() rejects the CAs of older clusters.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if _child(cluster, "insecure-skip-tls-verify") is True:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        elif authority := self._inline_or_file(cluster, "certificate-authority"):
            tls.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
        else:
            tls.load_default_certs()
        return tls

    def _load_client_certificate(self, tls: ssl.SSLContext, certificate_and_key: bytes) -> None:
        # The ssl module loads keys only from files. This file has no name, and stays in memory.
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.write(certificate_and_key)
            file.flush()
            try:
                tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
            except ssl.SSLError:
                raise ValueError("the client certificate and key are not a usable pair") from None

    def _inline_or_file(self, section: Any, key: str) -> bytes:
        inline = _text(section, f"{key}-data")
        return base64.b64decode(inline) if inline else self._file(section, key)

    def _file(self, section: Any, key: str) -> bytes:
        name = _text(section, key)
        if not name:
            return b""
        return self._root.path(posixpath.join(posixpath.dirname(self._path), name)).read_bytes()


def _child(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, dict) else None


def _text(section: Any, key: str) -> str | None:
    child = _child(section, key)
    return child if isinstance(child, str) else None
