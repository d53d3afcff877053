"""Upgrades from the first release, under a pod, with a file that only that release accepts."""

from operator import itemgetter

import pytest

from helpers.fleet import Fleet
from lab.lab import NODE
from lab.node import CONFIG, Node, eventually
from lab.package import first_release, package

pytestmark = pytest.mark.slow
SHARED = "nvidia.com/gpu.shared"
SAVED = "/var/lib/gpunode/config-before-upgrade.json"
SETTINGS = {"simulate": "h100x8", "pools": [{"gpus": [0], "resource": SHARED, "replicas": 4}]}
GOOD = f"simulate: h100x8\npools: [{{gpus: [0], resource: {SHARED}, replicas: 4}}]\n"
IN_CP1252 = b"# J\xfcrgen's GPUs\n" + GOOD.encode()
ERROR = f"{CONFIG}:1: not valid UTF-8"
VERSION = package().name.split("_")[1]


@pytest.fixture(scope="module")
def _packages(tmp_path_factory):
    node = Node()
    original = node.vm.read(CONFIG)
    node.vm.write("/var/tmp/first.deb", first_release(tmp_path_factory.mktemp("old")).read_bytes())
    node.vm.write("/var/tmp/this.deb", package().read_bytes())
    yield
    node.vm.write(CONFIG, original)
    node.vm.shell("""
        dpkg --install /var/tmp/this.deb </dev/null
        rm /var/tmp/first.deb /var/tmp/this.deb
    """)
    node.wait_until_served()


@pytest.fixture
def pod(node, _packages):
    """A pod with a shared GPU, on a node that runs the first release."""
    node.vm.write(CONFIG, IN_CP1252)
    node.vm.shell("dpkg --install /var/tmp/first.deb </dev/null")
    wait_until_served(node, "0.1.0")
    return node.start_pod(gpus=1, resource=SHARED)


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


def test_apt_shows_the_error_and_the_node_advertises_as_before(node, pod):
    container, devices = node.container_id(pod), node.gpu_nodes_in(pod)

    upgraded = node.vm.shell("apt-get install --yes /var/tmp/this.deb </dev/null 2>&1")

    assert ERROR in upgraded.stdout
    assert (installed(node), node.vm.output("dpkg --audit")) == (f"installed {VERSION}", "")
    wait_until_served(node, VERSION)
    assert ERROR in systemctl_status(node)
    assert node.container_id(pod) == container
    assert "No such device" in node.in_pod(pod, "cat /dev/nvidiactl")

    node.vm.shell("systemctl restart gpunode")
    wait_until_served(node, VERSION)
    node.vm.shell(f"ctr --namespace k8s.io tasks kill --signal KILL {container}")
    eventually("the container to restart", lambda: node.container_id(pod) not in (None, container))
    assert node.gpu_nodes_in(pod) == devices

    node.vm.write(CONFIG, GOOD)
    node.vm.shell("systemctl reload gpunode")
    eventually("the error to go", lambda: ERROR not in systemctl_status(node))
    node.vm.shell(f"test ! -e {SAVED}")


def test_upgrade_yml_leaves_the_host_as_it_is_and_site_yml_replaces_the_file(node, pod, playbook):
    container, agent = node.container_id(pod), node.unit("gpunode", "InvocationID")
    fleet = Fleet(node.cluster)
    access = {
        "gpunode_common_kubectl": fleet.kubectl,
        "gpunode_common_kubeconfig": fleet.kubeconfig,
    }
    try:
        refused = playbook("upgrade", **access)
        assert not fleet.is_cordoned(NODE)
    finally:
        left = {"metadata": {"annotations": {"gpunode/unfinished-upgrade": None}}}
        node.cluster.request("PATCH", f"nodes/{NODE}", left | {"spec": {"unschedulable": False}})

    assert refused.returncode != 0
    assert "not valid UTF-8" in " ".join(refused.stdout.split())
    assert (installed(node), node.unit("gpunode", "InvocationID")) == ("installed 0.1.0", agent)

    played = playbook("site", "--tags=agent", gpunode_agent_config=SETTINGS)

    assert played.returncode == 0, played.stdout
    wait_until_served(node, VERSION)
    assert "config.rejected" not in [problem["id"] for problem in node.status()["problems"]]
    assert node.container_id(pod) == container
