"""Config profiles that a Node's label selects, and how the agent uses a real API server."""

import contextlib
import http.server
import ssl
import threading
import time

import pytest

from gpunode.model import PROFILE_LABEL
from helpers.node import CREDENTIALS
from lab.pki import Authority
from lab.support import LabError, wait_for

PROFILES = {"default": {"pools": [{"replicas": 2}]}, "four": {"pools": [{"replicas": 4}]}}
SETTINGS = {"simulate": "t4", "node": {}, "profiles": PROFILES}
FEATURES = "etc/kubernetes/node-feature-discovery/features.d"
COUNT = "nvidia.com/gpu.count"


@pytest.mark.parametrize("label", [None, "", "four"])
@pytest.mark.parametrize("early", ["label", "node", "credentials", "nothing"])
def test_any_order_of_start_up_and_label_advertises_at_once_and_converges(
    agent, kubelet, node, early, label
):
    steps = {
        "credentials": node.join,
        "node": node.register,
        "label": lambda: node.label(PROFILE_LABEL, label),
    }
    before = ["nothing", *steps].index(early)
    for step in list(steps.values())[:before]:
        step()
    kubelet.start()

    agent.start(**SETTINGS)
    assert kubelet.watching().healthy
    for step in list(steps.values())[before:]:
        step()

    node.wait_for_label("nvidia.com/gpu.replicas", "4" if label else "2")
    kubelet.wait_for_healthy({"gpu": 4 if label else 2})
    assert agent.wait_until_ok()["profile"] == (label or "default")


def test_the_last_profile_stays_with_a_wrong_label_or_without_the_api_server(
    agent, kubelet, node, root
):
    kubelet.start()
    node.join().register({PROFILE_LABEL: "four"})
    agent.start(**SETTINGS)
    kubelet.wait_for_healthy({"gpu": 4})

    node.label(PROFILE_LABEL, "fuor")
    assert (
        "'fuor', which is not a config profile, so the profile four stays"
        in agent.wait_for_problem("profile.unknown")["seen"]
    )
    agent.stop()
    (root / CREDENTIALS[1:]).unlink()
    agent.start(**SETTINGS)
    kubelet.wait_for_healthy({"gpu": 4})
    assert [len(devices) for devices in kubelet.session_of("gpu").lists] == [4]

    node.join().label(PROFILE_LABEL, None)
    kubelet.wait_for_healthy({"gpu": 2})


def test_the_watch_survives_an_api_server_restart_and_a_rotated_certificate(agent, node, root):
    node.join().register()
    agent.start(**SETTINGS)
    node.wait_for_label(COUNT, "1")
    (root / CREDENTIALS[1:]).write_text(Authority().issue_node(node.name))

    node.cluster.restart_api_server()
    node.label(PROFILE_LABEL, "four")
    assert agent.status()["profile"] == "default"
    node.join()

    wait_for("the profile", lambda: agent.status()["profile"] == "four", timeout=120)


def test_a_changed_label_is_restored_at_once_but_at_a_limited_rate(agent, node):
    node.join().register()
    agent.start(**SETTINGS)
    node.wait_for_label(COUNT, "1")
    repairs, deadline = 0, time.monotonic() + 8
    while time.monotonic() < deadline:
        if node.metadata["labels"][COUNT] == "1":
            repairs += 1
            node.label(COUNT, "9")
    assert 2 <= repairs <= 5


def test_a_label_that_the_server_refuses_does_not_block_the_others(agent, node):
    name, api = node.name, "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["UPDATE"],
        "resources": ["nodes"],
    }
    test = f"object.metadata.name != '{name}' || !('{COUNT}' in object.metadata.labels)"
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": test}]}
    binding = {"policyName": name, "validationActions": ["Deny"]}
    for kind, spec in (("ies", policy), ("ybindings", binding)):
        node.cluster.request("POST", api + kind, {"metadata": {"name": name}, "spec": spec})
    node.join().register({"team": "a"})

    def is_enforced():
        with contextlib.suppress(LabError):
            node.label(COUNT, "9")
            node.cluster.request("DELETE", f"nodes/{name}")
            node.register({"team": "a"})
            return False
        return True

    wait_for("the policy", is_enforced)
    agent.start(**SETTINGS)

    assert COUNT in agent.wait_for_problem("node.labels_refused")["seen"]
    assert agent.ask("labels").keys() - node.metadata["labels"].keys() == {COUNT}


def test_the_labels_move_to_nfds_file_and_back(agent, node, root):
    node.join().register({"team": "a"})
    agent.start(**SETTINGS)
    labels = node.wait_for_label(COUNT, "1")

    agent.configure(**SETTINGS, labels={"output": "file"})
    agent.ask("reload")
    wait_for("our labels to go", lambda: node.metadata["labels"] == {"team": "a"})
    [file] = wait_for("the file", lambda: list((root / FEATURES).glob("[!.]*")))
    lines = file.read_text().splitlines()[1:]
    assert dict(line.split("=") for line in lines) | {"team": "a"} == labels

    agent.stop()
    assert f"delete /{FEATURES}/gpunode" in agent.cli("node", "reset", "--dry-run").stdout
    agent.start(**SETTINGS)
    wait_for("the file to go", lambda: not file.exists())


@contextlib.contextmanager
def server_that_answers(node, status, headers, body):
    """Runs a fake API server, for answers that a real one gives only under load or after hours."""
    calls = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            calls.append(("watch" in self.path, time.monotonic(), self.path))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(node.cluster.directory / "server.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        node.join(server=f"https://127.0.0.1:{server.server_port}")
        try:
            yield lambda watch: [call[1:] for call in calls if call[0] is watch]
        finally:
            server.shutdown()


def test_retry_after_is_honoured_even_when_there_is_a_fault_to_report(agent, node):
    with server_that_answers(node, 429, {"Retry-After": "4"}, b"{}") as calls:
        agent.start(**SETTINGS).wait_for_problem("node.throttled")
        agent.host.raise_xid(0, 79)
        for watch in (False, True):
            wait_for("a second call", lambda watch=watch: len(calls(watch)) > 1)
            assert calls(watch)[1][0] - calls(watch)[0][0] >= 4


def test_an_expired_watch_is_restarted_without_its_resource_version(agent, node):
    gone = b'{"type": "ERROR", "object": {"kind": "Status", "code": 410}}\n'
    with server_that_answers(node, 200, {}, gone) as calls:
        agent.start(**SETTINGS)
        wait_for("a second watch", lambda: len(calls(watch=True)) > 1)
        assert "resourceVersion" not in calls(watch=True)[1][1]

    node.join().register({PROFILE_LABEL: "four"})
    agent.wait_for("the profile", lambda status: status["profile"] == "four")
