"""A real control plane on loopback, under Node,RBAC authorisation and NodeRestriction."""

import base64
import json
import shutil
import ssl

import httpx
from prometheus_client.parser import text_string_to_metric_families

from lab.binaries import kubernetes_binaries
from lab.pki import Authority, key_pem, new_key
from lab.support import Daemons, LabError, free_ports, wait_for

# Exists only inside QEMU's private network, which forwards it to the loopback port.
ADDRESS_IN_VM = "10.0.2.100"


def kubeconfig(server, authority_pem, credentials_path):
    """Shaped as kubeadm writes it: the CA inline, certificate and key together in one file."""
    authority = base64.b64encode(authority_pem.encode()).decode()
    cluster = {"server": server, "certificate-authority-data": authority}
    user = {"client-certificate": str(credentials_path), "client-key": str(credentials_path)}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
    )


class Cluster:
    """All state is in `directory`, so that another process can use or stop the same cluster."""

    def __init__(self, directory):
        self.directory = directory
        self.daemons = Daemons(directory)

    @property
    def port(self):
        return int((self.directory / "port").read_text())

    @property
    def url(self):
        return f"https://127.0.0.1:{self.port}"

    def start(self):
        """Start etcd and the API server, and return the authority that they trust."""
        here = self.directory
        here.mkdir(mode=0o700, parents=True, exist_ok=True)
        api_port, client_port, peer_port = free_ports(3)
        authority = Authority()
        files = {
            "port": str(api_port),
            "ca.pem": authority.certificate,
            "ca.key": authority.key,
            "server.pem": authority.issue("apiserver", addresses=["127.0.0.1", ADDRESS_IN_VM]),
            "admin.pem": authority.issue("admin", "system:masters"),
            "accounts.pem": key_pem(new_key()),
        }
        for name, text in files.items():
            (here / name).write_text(text)
        admin = kubeconfig(self.url, authority.certificate, here / "admin.pem")
        (here / "admin.kubeconfig").write_text(admin)

        etcd = f"http://127.0.0.1:{client_port}"
        self._start(
            "etcd",
            f"--data-dir={here}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            f"--secure-port={api_port}",
            f"--advertise-address={ADDRESS_IN_VM}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--enable-bootstrap-token-auth",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--disable-admission-plugins=ServiceAccount",
            f"--client-ca-file={here}/ca.pem",
            f"--tls-cert-file={here}/server.pem",
            f"--tls-private-key-file={here}/server.pem",
            "--service-account-issuer=gpunode-lab",
            f"--service-account-key-file={here}/accounts.pem",
            f"--service-account-signing-key-file={here}/accounts.pem",
        )
        self._wait_until_ready()
        return authority

    def restart_api_server(self):
        self.stop_api_server()
        self.start_api_server()

    def stop_api_server(self):
        self.daemons.stop("kube-apiserver")

    def start_controllers(self):
        admin = f"--kubeconfig={self.directory}/admin.kubeconfig"
        options = [admin, "--secure-port=0", "--leader-elect=false"]
        self._start("kube-scheduler", *options)
        self._start(
            "kube-controller-manager",
            *options,
            # An emulated reboot is slow enough to look like a lost node.
            "--node-monitor-grace-period=10m",
            # These let a kubelet join with a bootstrap token, and rotate its certificate.
            "--controllers=*,bootstrapsigner",
            f"--cluster-signing-cert-file={self.directory}/ca.pem",
            f"--cluster-signing-key-file={self.directory}/ca.key",
        )

    def stop(self):
        self.daemons.stop_all()

    def save(self, name):
        """Stops the control plane, and copies etcd's data."""
        self.stop()
        shutil.copytree(self.directory / "etcd", self._saved_data(name))

    def has_saved(self, name):
        return self._saved_data(name).exists()

    def restore(self, name):
        """Restarts the control plane, controllers included, from a copy of etcd's data."""
        self.stop()
        shutil.rmtree(self.directory / "etcd")
        shutil.copytree(self._saved_data(name), self.directory / "etcd")
        self.daemons.start_again("etcd")
        self.start_api_server()
        self.start_controllers()

    def _saved_data(self, name):
        return self.directory / "snapshots" / name

    def request(self, method, path, body=None):
        """Call the core API, or another by its absolute path, as the cluster's administrator."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        url = path if path.startswith("/") else f"/api/v1/{path}"
        reply = self._send(method, url, json=body, headers={"Content-Type": content_type})
        if reply.is_error:
            raise LabError(f"{method} {path}: {reply.text}")
        return reply.json()

    def get(self, path):
        return self.request("GET", path)

    def count_requests(self, verb, resource, subresource=""):
        """How many the API server has had, which shows even a write that changed nothing."""
        families = text_string_to_metric_families(self._send("GET", "/metrics").text)
        [requests] = [family for family in families if family.name == "apiserver_request"]
        wanted = {"verb": verb, "resource": resource, "subresource": subresource}.items()
        return sum(each.value for each in requests.samples if wanted <= each.labels.items())

    def _send(self, method, path, **options):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(self.directory / "ca.pem")
        tls.load_cert_chain(self.directory / "admin.pem")
        return httpx.request(
            method, self.url + path, verify=tls, trust_env=False, timeout=30, **options
        )

    def start_api_server(self):
        self.daemons.start_again("kube-apiserver")
        self._wait_until_ready()

    def _wait_until_ready(self):
        wait_for("the API server", self._is_ready, timeout=120, interval=0.1)

    def _start(self, program, *options):
        self.daemons.start(program, kubernetes_binaries() / program, *options)

    def _is_ready(self):
        self.daemons.check()
        try:
            return self._send("GET", "/readyz").is_success
        except httpx.TransportError:
            return False
