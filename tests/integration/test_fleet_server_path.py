"""Rollouts through a proxy that serves several clusters by path, with real kubectl programs."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from gpunode.config.settings import NodeConfig
from gpunode.k8s.client import open_node
from gpunode.k8s.kubectl_api import KubectlApi
from gpunode.k8s.kubelet_api import KubeletApi
from gpunode.util.root import Root
from helpers.fleet import Fleet
from helpers.node import Node
from helpers.tools import need
from lab.binaries import conda_binaries
from lab.cluster import kubeconfig
from lab.pki import Authority
from lab.support import run

pytestmark = pytest.mark.slow
PREFIX = "/k8s/clusters/c-m-4x7"
NODE_PATH = "/api/v1/nodes/gpu-1"
EVICTION_PATH = "/api/v1/namespaces/default/pods/web/eviction"
POD = {
    "metadata": {"namespace": "default", "name": "web", "uid": "1"},
    "spec": {"containers": []},
    "status": {},
}


class Handler(BaseHTTPRequestHandler):
    """Two clusters, one at the root and one under PREFIX. Each has a Node gpu-1 with one pod."""

    def answer(self):
        path, objects = self.path.partition("?")[0], self.server.objects
        self.server.requests.append((self.command, path))
        body = self.read_body()
        if self.command == "PUT":
            objects[path] = json.loads(body)
        elif path.endswith(EVICTION_PATH):
            objects[path.removesuffix(EVICTION_PATH) + "/api/v1/pods"] = {"items": []}
            objects[path] = {}
        text = json.dumps(objects.get(path, {})).encode()
        self.send_response(200 if path in objects else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_PUT = do_POST = answer  # noqa: N815 (the names are the library's)

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_arguments):
        pass


@pytest.fixture
def proxy(tmp_path):
    authority, server = Authority(), ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.objects, server.authority = [], {}, authority
    for cluster in ("", PREFIX):
        server.objects[cluster + NODE_PATH] = {"metadata": {"name": "gpu-1"}, "spec": {}}
        server.objects[f"{cluster}/api/v1/pods"] = {"items": [POD]}
    # The certificate is for another address, so that only `tls-server-name` makes it valid.
    (tmp_path / "server.pem").write_text(authority.issue("proxy", addresses=["127.0.0.2"]))
    (tmp_path / "admin.pem").write_text(authority.issue("admin"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    server.socket = tls.wrap_socket(server.socket, server_side=True)

    def write_kubeconfig(path):
        file = tmp_path / "admin.kubeconfig"
        url = f"https://127.0.0.1:{server.server_port}{path}"
        config = json.loads(kubeconfig(url, authority.certificate, tmp_path / "admin.pem"))
        config["clusters"][0]["cluster"]["tls-server-name"] = "127.0.0.2"
        file.write_text(json.dumps(config))
        return file

    server.write_kubeconfig = write_kubeconfig
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["kubectl-1.33", "kubernetes"])
def kubectl(request):
    need("micromamba")
    return str(conda_binaries(request.param) / "kubectl")


def outside(proxy):
    return [(method, path) for method, path in proxy.requests if not path.startswith(f"{PREFIX}/")]


def test_a_rollout_locks_cordons_and_drains_in_the_cluster_of_its_url_alone(
    proxy, kubectl, tmp_path
):
    proxy.write_kubeconfig(f"{PREFIX}/")
    fleet = Fleet(SimpleNamespace(directory=tmp_path))
    fleet.kubectl = kubectl

    fleet.steps("gpu-1", "claim")
    report = fleet.step("drain", "gpu-1", "--force", "--timeout=20").report

    assert outside(proxy) == []
    assert report["actions"] == ["cordon gpu-1", "evict default/web"]
    assert proxy.objects[PREFIX + NODE_PATH]["spec"] == {"unschedulable": True}
    assert ("POST", PREFIX + EVICTION_PATH) in proxy.requests


def test_a_change_of_the_current_context_does_not_move_a_step_that_has_begun(proxy, kubectl):
    file = proxy.write_kubeconfig("")
    config = json.loads(file.read_text())
    first = config["clusters"][0]["cluster"]
    other = {**first, "server": first["server"] + PREFIX}
    config["clusters"].append({"name": "other", "cluster": other})
    config["contexts"].append({"name": "other", "context": {"cluster": "other", "user": "lab"}})
    file.write_text(json.dumps(config))
    api = KubectlApi(kubectl, str(file))
    api.get(NODE_PATH)

    run(kubectl, f"--kubeconfig={file}", "config", "use-context", "other")
    api.get(NODE_PATH)

    assert proxy.requests == [("GET", NODE_PATH)] * 2


def test_the_roles_own_kubectl_calls_keep_the_path(proxy, kubectl, tmp_path):
    options = [f"--kubeconfig={proxy.write_kubeconfig(PREFIX)}", f"--cache-dir={tmp_path}/cache"]

    run(kubectl, *options, "get", "daemonsets", "--all-namespaces", check=False)

    assert (bool(proxy.requests), outside(proxy)) == (True, [])


def test_the_agents_clients_keep_the_path(proxy, root):
    node = Node(root, None, proxy.authority).join(f"https://127.0.0.1:{proxy.server_port}{PREFIX}")
    file = node.root / "etc/kubernetes/kubelet.conf"
    config = json.loads(file.read_text())
    config["clusters"][0]["cluster"]["tls-server-name"] = "127.0.0.2"
    file.write_text(json.dumps(config))

    with open_node(Root(root), NodeConfig(name="gpu-1")) as api:
        api.get()
        api.get_pod("default", "web")
    KubeletApi(Root(root), NodeConfig()).get(NODE_PATH)

    assert (len(proxy.requests), outside(proxy)) == (3, [])
