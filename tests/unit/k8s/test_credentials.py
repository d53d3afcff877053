"""Finding kubelet's kubeconfig, and reading the credentials and the node name from it."""

import base64
import json
import socket

import pytest

from gpunode.k8s.credentials import load_credentials, node_name_in
from gpunode.kubelet.layouts import KUBECONFIGS
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from lab.pki import Authority

AUTHORITY = Authority()
NODE_PEM = AUTHORITY.issue_node("gpu-7.example.org")


def inline(text):
    return base64.b64encode(text.encode()).decode()


@pytest.fixture
def write(root):
    def write(user, path=KUBECONFIGS[0], **files):
        cluster = {"server": "https://127.0.0.1:1", "certificate-authority": "ca.crt"}
        config = {
            "current-context": "right",
            "contexts": [
                {"name": "wrong", "context": {"cluster": "gone", "user": "gone"}},
                {"name": "right", "context": {"cluster": "c", "user": "u"}},
            ],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        }
        target = Root(root).path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(json.dumps(config))
        for name, text in {"ca.crt": AUTHORITY.certificate, **files}.items():
            target.with_name(name).write_text(text)
        return Root(root)

    return write


@pytest.mark.parametrize("path", KUBECONFIGS)
def test_each_distributions_kubeconfig_is_found_with_files_beside_it(write, path):
    certificate, mark, key = NODE_PEM.partition("-----BEGIN EC")
    root = write(
        {"client-certificate": "crt", "client-key": "key"}, path, crt=certificate, key=mark + key
    )
    assert load_credentials(root, None).node_name == "gpu-7.example.org"


def test_an_inline_key_leaves_no_copy_behind(write):
    root = write({"client-certificate-data": inline(NODE_PEM), "client-key-data": inline(NODE_PEM)})
    before = sorted(root.directory.rglob("*"))
    assert load_credentials(root, None).node_name == "gpu-7.example.org"
    assert sorted(root.directory.rglob("*")) == before


def test_a_token_is_used_with_the_host_name_and_never_shown(write):
    credentials = load_credentials(write({"tokenFile": "token"}, token="s3cret\n"), None)
    assert (credentials.token, credentials.node_name) == ("s3cret", socket.gethostname().lower())
    assert "s3cret" not in repr(credentials)


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        ({}, "no client certificate, token or exec plugin"),
        ({"client-certificate": "gone.pem"}, "gone.pem: No such file"),
        ({"client-certificate-data": inline(AUTHORITY.certificate)}, "not a usable pair"),
        ({"token": "s3cret\nX-Header: 1"}, "control characters"),
    ],
)
def test_unusable_credentials_name_the_file_and_the_cause(write, user, cause):
    with pytest.raises(GpunodeError, match=rf"kubelet\.conf: .*{cause}") as caught:
        load_credentials(write(user), None)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("length", [1, 10, 52])
def test_the_node_name_is_read_whatever_its_length(length):
    assert node_name_in(AUTHORITY.issue_node("n" * length).encode()) == "n" * length


def test_another_identity_gives_no_node_name():
    assert node_name_in(AUTHORITY.issue("admin").encode()) is None
