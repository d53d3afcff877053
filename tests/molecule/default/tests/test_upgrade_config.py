"""Upgrades from the first release, under a pod, with a file that only that release accepts."""

import tempfile
from operator import itemgetter
from pathlib import Path

import pytest

from helpers.fleet import Fleet
from lab.lab import NODE
from lab.node import CONFIG, eventually, problems
from lab.package import first_release, package
from lab.playbooks import play, play_and_fail
from lab.snapshots import INSTALLED, Snapshot

POD = "job"
SHARED = "nvidia.com/gpu.shared"
SAVED = "/var/lib/gpunode/config-before-upgrade.json"
SETTINGS = {"simulate": "h100x8", "pools": [{"gpus": [0], "resource": SHARED, "replicas": 4}]}
GOOD = f"simulate: h100x8\npools: [{{gpus: [0], resource: {SHARED}, replicas: 4}}]\n"
IN_CP1252 = b"# J\xfcrgen's GPUs\n" + GOOD.encode()
ERROR = f"{CONFIG}:1: this line is not valid UTF-8"
VERSION = package().name.split("_")[1]


def downgrade(node):
    """Installs the first release, and starts a pod with a shared GPU."""
    with tempfile.TemporaryDirectory() as directory:
        node.vm.write("/var/tmp/first.deb", first_release(Path(directory)).read_bytes())
    node.vm.write("/var/tmp/this.deb", package().read_bytes())
    node.vm.write(CONFIG, IN_CP1252)
    node.vm.shell("dpkg --install /var/tmp/first.deb </dev/null")
    wait_until_served(node, "0.1.0")
    node.start_pod(gpus=1, resource=SHARED, name=POD)


pytestmark = [
    pytest.mark.slow,
    pytest.mark.starts_from(Snapshot("first-release", INSTALLED, downgrade)),
]


def wait_until_served(node, version):
    def is_served(status):
        connected = filter(itemgetter("kubelet_connected"), status["resources"])
        counts = {resource["name"]: resource["healthy"] for resource in connected}
        return status["version"] == version and counts == {"nvidia.com/gpu": 7, SHARED: 4}

    node.wait_for_status(f"{version} to serve both resources", is_served)
    node.wait_for_gpus(4, SHARED)


def installed(node):
    return node.vm.output("dpkg-query --show '--showformat=${db:Status-Status} ${Version}' gpunode")


def systemctl_status(node):
    return node.vm.output("systemctl status --full --no-pager --lines=0 gpunode")


def test_apt_shows_the_error_and_the_node_advertises_as_before(node):
    container, devices = node.container_id(POD), node.gpu_nodes_in(POD)

    upgraded = node.vm.shell("apt-get install --yes /var/tmp/this.deb </dev/null 2>&1")

    assert ERROR in upgraded.stdout
    assert (installed(node), node.vm.output("dpkg --audit")) == (f"installed {VERSION}", "")
    wait_until_served(node, VERSION)
    assert ERROR in systemctl_status(node)
    assert node.container_id(POD) == container
    assert "No such device" in node.in_pod(POD, "cat /dev/nvidiactl")

    node.vm.shell("systemctl restart gpunode")
    wait_until_served(node, VERSION)
    node.restart_container(POD)
    assert node.gpu_nodes_in(POD) == devices

    node.vm.write(CONFIG, GOOD)
    node.vm.shell("systemctl reload gpunode")
    eventually("the error to go", lambda: ERROR not in systemctl_status(node))
    node.vm.shell(f"test ! -e {SAVED}")


def test_upgrade_yml_leaves_the_host_as_it_is_and_site_yml_replaces_the_file(node):
    container, agent = node.container_id(POD), node.unit("gpunode", "InvocationID")

    refused = play_and_fail("upgrade")

    assert "not valid UTF-8" in refused.text
    assert not Fleet(node.cluster).is_cordoned(NODE)
    assert (installed(node), node.unit("gpunode", "InvocationID")) == ("installed 0.1.0", agent)

    play("site", "--tags=agent", gpunode_agent_config=SETTINGS)

    wait_until_served(node, VERSION)
    assert "config.rejected" not in problems(node.status())
    assert node.container_id(POD) == container
