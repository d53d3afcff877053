"""gpunode reads a kubeconfig exactly as kubectl does, which uses the same library as kubelet."""

import json
import ssl

import pytest

from gpunode.k8s.credentials import load_credentials
from gpunode.util.root import Root
from lab.binaries import kubernetes_binaries
from lab.support import run

pytestmark = pytest.mark.slow
CLEAN = """\
apiVersion: v1
kind: Config
current-context: here
contexts:
- name: here
  context: {cluster: ours, user: node}
clusters:
- name: ours
  cluster:
    server: https://first.example
    insecure-skip-tls-verify: false
users:
- name: node
  user: {token: a}
"""
SERVER = "    server: https://first.example\n"
FORMS = {
    "a key twice": CLEAN.replace(SERVER, f"{SERVER}    server: https://second.example\n"),
    "a merge below": CLEAN.replace(SERVER, f"{SERVER}    <<: {{server: https://second.example}}\n"),
    "a merge of two": CLEAN.replace("{token: a}", "{<<: [{token: b}, {token: c}]}"),
    "yes for true": CLEAN.replace("false", "yes"),
    "a second document": f"{CLEAN}---\ncurrent-context: elsewhere\n",
    "an anchor used again": CLEAN.replace("{token: a}", "{username: &x a, as: &x b, token: *x}"),
    "tabs and CRLF": CLEAN.replace(": ", ":\t").replace("\n", "\r\n"),
    "a tab in a value": CLEAN.replace(SERVER, f"{SERVER}    tls-server-name: a\tb\xa0c\n"),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_a_kubeconfig_is_read_as_kubectl_reads_it(root, text):
    (path := root / "kubeconfig").write_text(text)
    view = ["config", "view", "--raw", "--minify", "--output=json"]
    theirs = json.loads(run(kubernetes_binaries() / "kubectl", "--kubeconfig", path, *view).stdout)
    cluster, user = theirs["clusters"][0]["cluster"], theirs["users"][0]["user"]

    ours = load_credentials(Root(root), "/kubeconfig")

    assert (ours.server, ours.token) == (cluster["server"], user["token"])
    assert ours.tls.server_name == cluster.get("tls-server-name")
    assert (ours.tls.verify_mode == ssl.CERT_NONE) == cluster.get("insecure-skip-tls-verify", False)
