"""What another user of the host can do and learn, and where credentials must not end up."""

import json
import os
import re
import socket
import tarfile

import pytest

from gpunode.daemon.control.client import CONTROL_SOCKET
from gpunode.util.errors import GpunodeError
from helpers.node import CREDENTIALS
from helpers.processes import as_nobody
from lab.support import wait_for

TOKEN = "a-token-of-kubelets"


@pytest.fixture
def faulty(agent, kubelet, root):
    """An agent with a fault whose Xid message names a process."""
    if os.geteuid():
        pytest.skip("only root can act as another user")
    root.chmod(0o755)
    kubelet.start()
    agent.start().host.raise_xid(2, 48)
    wait_for("the fault", lambda: "trainer" in json.dumps(agent.ask("events")))
    agent.ask("quarantine", gpus=["3"], reason="so that the ledger is on the disk")
    return agent


def own_files(root):
    """Returns gpunode's files, without the simulator's, which stand in for the kernel's."""
    files = (
        path for place in ("etc", "run", "var/lib/gpunode") for path in (root / place).rglob("*")
    )
    return [path for path in files if "simulation" not in path.parts and not path.is_symlink()]


def test_another_user_can_change_nothing(faulty, kubelet, root):
    plugin = kubelet.directory / kubelet.watching().request.endpoint
    with pytest.raises(GpunodeError) as unknown:
        faulty.ask("no such command")
    commands = set(str(unknown.value).rpartition("its commands are ")[2].split(", "))
    paths = own_files(root)

    with as_nobody(), socket.socket(socket.AF_UNIX) as client:
        for command in commands - {"status", "labels", "explain", "events"}:
            with pytest.raises(GpunodeError, match="only root"):
                faulty.ask(command, reason="none", seconds=60)
        with pytest.raises(PermissionError):
            client.connect(str(plugin))
        writable = [path for path in paths if os.access(path, os.W_OK, effective_ids=True)]

    assert {"release", "pause", "reload"} <= commands
    assert writable == [root / CONTROL_SOCKET[1:]]


def test_another_user_learns_of_no_process(faulty, root):
    paths, seen = own_files(root), [faulty.http().text]

    with as_nobody():
        seen += (json.dumps(faulty.ask(name, gpu="2")) for name in ("status", "explain", "events"))
        for path in filter(lambda path: os.access(path, os.R_OK, effective_ids=True), paths):
            seen += [path.read_text()] if path.is_file() else []

    assert sum("xid.48" in text for text in seen) >= 4
    assert [text for text in seen if re.search(r"trainer|pid.4242", text)] == []


def test_no_log_or_bundle_holds_a_credential(agent, kubelet, node, root):
    node.join().register()
    kubeconfig = root / "etc/kubernetes/kubelet.conf"
    document = json.loads(kubeconfig.read_text())
    document["users"][0]["user"]["token"] = TOKEN
    kubeconfig.write_text(json.dumps(document))
    key = re.search(r"PRIVATE KEY-----\n(.+)\n(.+)", (root / CREDENTIALS[1:]).read_text())
    agent.start(log_level="debug", node={"enabled": True})
    node.wait_for_label("nvidia.com/gpu.count", "8")

    # An invalid file is the riskiest case, since its error message might quote it.
    kubeconfig.write_text(json.dumps(document).replace(f'{TOKEN}"', TOKEN))
    agent.host.raise_xid(2, 48)
    agent.wait_for_problem("node.no_credentials")
    agent.cli("bundle", "--output", root / "bundle.tar.gz")

    with tarfile.open(root / "bundle.tar.gz") as archive:
        texts = [agent.log, *(archive.extractfile(member).read().decode() for member in archive)]
    assert sum("kubelet.conf" in text for text in texts) >= 3
    assert [
        text for text in texts if any(secret in text for secret in (TOKEN, *key.groups()))
    ] == []
