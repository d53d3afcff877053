"""Loads kubelet's credentials. They are read again for each use, since kubelet rotates them."""

import base64
import posixpath
import re
import socket
import ssl
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpunode.k8s.exec_plugin import ExecPluginError, exec_credential
from gpunode.k8s.proxy import proxy_for, without_password
from gpunode.kubelet.discovery import Kubelet, find_kubelet
from gpunode.kubelet.environment import kubelet_environment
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
JOIN = "Join the node to a cluster, or set node.kubeconfig."
PLUGIN_FIX = (
    "Check that the plugin works for root without a terminal, and without writing to /etc or /usr. "
    "Otherwise set node.kubeconfig to a file with a certificate or token of this node."
)


class CredentialsError(GpunodeError):
    """There is no kubeconfig, or it cannot be used."""

    def __init__(self, cause: str, fix: str = JOIN) -> None:
        super().__init__(cause)
        self.fix = fix


class TlsContext(ssl.SSLContext):
    """A context that checks the server's certificate against `server_name`, if that is set.

    httpx has an option for this, but ignores it when the connection goes through a proxy.
    """

    server_name: str | None = None

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return super().wrap_socket(*arguments, **self._with_name(options))

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return super().wrap_bio(*arguments, **self._with_name(options))

    def _with_name(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"server_hostname": self.server_name} if self.server_name else options


@dataclass(frozen=True)
class Credentials:
    """The API server's address, and the identity with which to call it."""

    server: str
    node_name: str
    tls: TlsContext
    proxy: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    @property
    def route(self) -> str:
        """The server, and the proxy if there is one, for a message."""
        return self.server + (f" through {without_password(self.proxy)}" if self.proxy else "")


def load_credentials(root: Root, chosen: str | None) -> Credentials:
    """Loads the `chosen` kubeconfig, or otherwise kubelet's. Raises CredentialsError."""
    kubelet = find_kubelet(root)
    path = chosen or kubelet.kubeconfig or next(filter(root.exists, KUBECONFIGS), None)
    if path is None:
        raise CredentialsError(
            f"kubelet has no kubeconfig at {KUBECONFIGS[0]} or any other known path"
        )
    try:
        return _Kubeconfig(root, path).credentials(kubelet)
    except ExecPluginError as error:
        raise CredentialsError(f"{path}: {error}", PLUGIN_FIX) from None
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

    def credentials(self, kubelet: Kubelet) -> Credentials:
        context = self._named("context", _text(self._document, "current-context"))
        cluster = self._named("cluster", _text(context, "cluster"))
        user = self._named("user", _text(context, "user"))
        server = _text(cluster, "server") or ""
        if not server.startswith("https://"):
            raise ValueError("the cluster's server is not an https:// address")

        environment = kubelet_environment(self._root, kubelet)
        certificate, key, token = self._identity(user, cluster, kubelet, environment)
        if not re.fullmatch(r"[!-~]*", token):
            raise ValueError("the token contains spaces or control characters")
        tls = self._tls_context(cluster)
        if certificate:
            self._load_client_certificate(tls, certificate + b"\n" + key)
        host_name = kubelet.hostname_override or socket.gethostname()
        return Credentials(
            server=server,
            node_name=node_name_in(certificate) or host_name.lower(),
            tls=tls,
            proxy=proxy_for(server, _text(cluster, "proxy-url"), environment),
            token=token or None,
        )

    def _identity(
        self, user: Any, cluster: Any, kubelet: Kubelet, environment: Mapping[str, str]
    ) -> tuple[bytes, bytes, str]:
        """Returns the client certificate, its key and the token. Any of them may be empty."""
        # With rotation, the certificate in kubelet's kubeconfig is only its first one.
        rotated = kubelet.rotated_certificate
        if rotated and self._path == kubelet.kubeconfig and self._root.exists(rotated):
            return self._root.path(rotated).read_bytes(), b"", ""
        certificate = self._inline_or_file(user, "client-certificate")
        token = _text(user, "token") or self._file(user, "tokenFile").decode().strip()
        if certificate or token:
            return certificate, certificate and self._inline_or_file(user, "client-key"), token
        if not (plugin := _child(user, "exec")):
            raise ValueError("the user has no client certificate, token or exec plugin")
        printed = exec_credential(
            self._root, self._path, plugin, self._cluster_info(cluster), environment
        )
        return printed.certificate, printed.key, printed.token

    def _cluster_info(self, cluster: Any) -> dict[str, object]:
        """Returns the cluster as an exec plugin is told of it."""
        keys = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
        info = {key: _child(cluster, key) for key in keys}
        authority = self._inline_or_file(cluster, "certificate-authority")
        info["certificate-authority-data"] = base64.b64encode(authority).decode()
        for extension in _child(cluster, "extensions") or ():
            if _text(extension, "name") == "client.authentication.k8s.io/exec":
                info["config"] = _child(extension, "extension")
        return {key: value for key, value in info.items() if value}

    def _named(self, kind: str, name: str | None) -> Any:
        """Returns the cluster, user or context of that name or, without a name, the only one."""
        listed = _child(self._document, f"{kind}s")
        entries = listed if isinstance(listed, list) else []
        for entry in entries:
            if _text(entry, "name") == name or (not name and len(entries) == 1):
                return _child(entry, kind)
        raise ValueError(f"has no {kind} named {name!r}" if name else f"names no {kind}")

    def _tls_context(self, cluster: Any) -> TlsContext:
        # From Python 3.13, create_default_context() rejects the CAs of older clusters.
        tls = TlsContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.server_name = _text(cluster, "tls-server-name")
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
