"""Reaching a real API server in each of the ways that kubelet's kubeconfig can ask for."""

import contextlib
import json
import select
import socket
import socketserver
import threading

import pytest

from gpunode.config.settings import NodeConfig
from gpunode.k8s.client import NodeError, open_node
from gpunode.k8s.credentials import load_credentials
from helpers.node import CREDENTIALS
from lab.binaries import kubernetes_binaries
from lab.support import run

KUBECONFIG = "/etc/kubernetes/kubelet.conf"
EXEC_API = "client.authentication.k8s.io/v1"


@pytest.fixture
def host(scratch_host, node):
    node.join().register()
    scratch_host.write("/usr/lib/systemd/system/kubelet.service", "")
    return scratch_host


def edit(host, user=None, **cluster):
    config = json.loads(host.read(KUBECONFIG))
    config["clusters"][0]["cluster"].update(cluster)
    config["users"][0]["user"] = user or config["users"][0]["user"]
    host.write(KUBECONFIG, json.dumps(config))


def fetched_name(host):
    with open_node(host.root, NodeConfig()) as api:
        return api.get()["metadata"]["name"]


def use_plugin(host, script, **settings):
    host.script("login", script)
    plugin = {"apiVersion": EXEC_API, "command": "../../usr/bin/login", "interactiveMode": "Never"}
    edit(host, {"exec": plugin | settings})


def write_credential(host, **status):
    credential = {"apiVersion": EXEC_API, "kind": "ExecCredential", "status": status}
    host.write("/credential", json.dumps(credential))


@pytest.mark.parametrize(
    ("setting", "flags", "is_followed"),
    [
        ("rotateCertificates: true", "", True),
        ("", "--rotate-certificates --v=2", True),
        ("rotateCertificates: true", "--rotate-certificates=false", False),
        ("", "", False),
    ],
)
def test_the_rotated_certificate_replaces_an_expired_one_if_rotation_is_on(
    host, node, setting, flags, is_followed
):
    host.write(CREDENTIALS, node.authority.issue_node(node.name, seconds=-60))
    host.write("/pki/kubelet-client-current.pem", node.authority.issue_node(node.name))
    host.write("/var/lib/kubelet/config.yaml", setting)
    host.write("/etc/default/kubelet", f'KUBELET_EXTRA_ARGS="--cert-dir=/pki {flags}"')

    if is_followed:
        assert fetched_name(host) == node.name
    else:
        with pytest.raises(NodeError, match="answered 401"):
            fetched_name(host)


def test_an_exec_plugin_is_asked_as_kubectl_asks_it_and_again_only_when_it_must(host, node):
    certificate, mark, key = node.authority.issue_node(node.name).partition("-----BEGIN EC")
    identity = {"clientCertificateData": certificate, "clientKeyData": mark + key}
    write_credential(host, **identity, expirationTimestamp="2001-01-01T00:00:00Z")
    script = 'echo "[\\"$1 $REGION\\", $KUBERNETES_EXEC_INFO]" | tr -d "\\n" >>asked; echo >>asked'
    settings = {"args": ["a b"], "env": [{"name": "REGION", "value": "north"}]}
    use_plugin(host, f"{script}; cat credential", provideClusterInfo=True, **settings)

    def requests():
        return list(map(json.loads, host.read("/asked").splitlines()))

    assert fetched_name(host) == node.name
    write_credential(host, **identity, expirationTimestamp="2101-01-01T00:00:00.123456789+02:00")
    assert [fetched_name(host) for _ in range(3)] == [node.name] * 3
    assert len(requests()) == 2

    kubectl = kubernetes_binaries() / "kubectl", "--kubeconfig", host.root.path(KUBECONFIG)
    run(*kubectl, "get", "--raw", f"/api/v1/nodes/{node.name}")
    ours, theirs = requests()[0], requests()[-1]
    theirs[1]["spec"]["cluster"].pop("config")
    assert ours == theirs


def test_a_plugins_token_goes_with_kubelets_host_name(host):
    write_credential(host, token="s3cret")
    use_plugin(host, "cat credential")
    host.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--hostname-override=MI-0123")

    credentials = load_credentials(host.root, None)

    assert (credentials.token, credentials.node_name) == ("s3cret", "mi-0123")


@pytest.mark.parametrize(
    ("script", "settings", "cause"),
    [
        ("echo s3cret; echo no such role >&2; exit 3", {}, "exit status 3: no such role"),
        ("echo s3cret", {}, "did not print an ExecCredential"),
        ("""echo '{"status": {}}'""", {}, "neither a token nor a certificate"),
        ("", {"command": "absent"}, "absent is not installed"),
        ("", {"args": [1]}, "strings in args and env"),
    ],
)
def test_a_plugin_that_fails_gets_advice_that_fits(host, script, settings, cause):
    use_plugin(host, script, **settings)

    with pytest.raises(NodeError, match=cause) as raised:
        fetched_name(host)

    assert "Check that the plugin works" in raised.value.fix
    assert "s3cret" not in str(raised.value)


@contextlib.contextmanager
def proxy_to(port, scheme):
    """Yields the URL of a proxy that leads to this port whatever is asked, and the requests."""
    requests = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            client.settimeout(30)
            if scheme == "socks5":
                client.recv(512)
                client.sendall(b"\5\0")
            requests.append(client.recv(4096))
            client.sendall(
                b"\5\0\0\1\0\0\0\0\0\0" if scheme == "socks5" else b"HTTP/1.1 200 OK\r\n\r\n"
            )
            with socket.create_connection(("127.0.0.1", port)) as server:
                peers = {client: server, server: client}
                while ready := select.select([*peers], [], [], 30)[0]:
                    if not (data := ready[0].recv(65536)):
                        return
                    peers[ready[0]].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{proxy.server_address[1]}", requests
        finally:
            proxy.shutdown()


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_the_kubeconfigs_proxy_is_used(host, node, scheme):
    with proxy_to(node.cluster.port, scheme) as (address, requests):
        # The server's certificate is not for this address, which only the proxy is told of.
        server = {"server": "https://127.0.0.2:1", "tls-server-name": "127.0.0.1"}
        edit(host, **server, **{"proxy-url": f"{scheme}://{address}"})

        assert fetched_name(host) == node.name

    assert len(requests) == 1


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_silent_proxy_is_given_up_on(host, scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        edit(host, **{"proxy-url": f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"})

        with (
            pytest.raises(NodeError, match="through"),
            open_node(host.root, NodeConfig(), 1) as api,
        ):
            api.get()


def test_a_proxy_of_the_wrong_kind_is_a_problem_that_names_it(host, node):
    with proxy_to(node.cluster.port, "http") as (address, _requests):
        edit(host, **{"proxy-url": f"socks5://me:s3cret@{address}"})

        with pytest.raises(NodeError, match=f"through socks5://{address}") as raised:
            fetched_name(host)

    assert (raised.value.id, "s3cret" in str(raised.value)) == ("node.api_unreachable", False)
