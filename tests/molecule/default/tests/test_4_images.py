"""The common kinds of CUDA image, as pods of user 1000 on a read-only root, with no toolkit."""

import shlex

import pytest

from lab import cuda_images, driver
from lab.cuda_images import DRIVER_CHECK, HOST, LIBCUDA, OLDER, TRITON
from lab.node import CONFIG, PODS, PROFILE, RESOURCE, eventually
from lab.package import first_release, package

KINDS = ("python", "cuda", "vllm", "vllm-0.10")
SOCKET = "/run/nvidia-persistenced/socket"


@pytest.fixture(scope="module")
def takes_cdi(real_driver):
    """Whether pods get the CDI reply, which they must unless containerd is too old for it."""
    node = real_driver
    assert node.vm.shell("command -v nvidia-ctk nvidia-cdi-hook", check=False).stdout == ""
    node.vm.write("/var/tmp/images.tar", cuda_images.archive(KINDS))
    node.vm.shell("ctr --namespace k8s.io images import /var/tmp/images.tar")
    is_old = node.vm.output("containerd --version").split()[2].lstrip("v").startswith("1.6")
    node.wait_until_served()
    expected = "direct" if is_old else "cdi"
    node.wait_for_status(f"the {expected} reply", lambda s: s["resources"][0]["reply"] == expected)
    yield not is_old
    names = " ".join(map(cuda_images.image_name, KINDS))
    node.vm.shell(f"ctr --namespace k8s.io images remove {names}; rm /var/tmp/images.tar")


def output_of(node, kind, script, env=()):
    """Returns all that a pod with one GPU prints."""
    container = {
        "name": "main",
        "image": cuda_images.image_name(kind),
        "imagePullPolicy": "Never",
        "command": ["/bin/busybox", "sh", "-c", f"exec >/dev/termination-log 2>&1; {script}"],
        "env": env,
        "resources": {"limits": {RESOURCE: 1}},
        "securityContext": {"runAsUser": 1000, "readOnlyRootFilesystem": True},
    }
    spec = {"containers": [container], "hostNetwork": True, "restartPolicy": "Never"}
    pod = node.cluster.request("POST", PODS, {"metadata": {"generateName": "pod-"}, "spec": spec})

    def ending():
        status = node.cluster.get(f"{PODS}/{pod['metadata']['name']}")["status"]
        return status if status["phase"] in ("Succeeded", "Failed") else None

    [status] = eventually("the pod to end", ending)["containerStatuses"]
    return status["state"]["terminated"]["message"].strip()


@pytest.mark.usefixtures("takes_cdi")
@pytest.mark.parametrize(
    ("kind", "script", "expected"),
    [
        ("python", TRITON, "/usr/lib/x86_64-linux-gnu/libcuda.so"),
        ("cuda", DRIVER_CHECK, "driver detected"),
        ("vllm", LIBCUDA, HOST),
    ],
    ids=KINDS[:3],
)
def test_an_image_finds_the_hosts_driver_under_either_reply(node, kind, script, expected):
    assert output_of(node, kind, script) == expected


def test_an_image_that_goes_by_its_ld_cache_needs_cdi_or_the_doctors_advice(node, takes_cdi):
    findings = {finding["id"]: finding for finding in node.doctor()["findings"]}

    assert output_of(node, "vllm-0.10", LIBCUDA) == (HOST if takes_cdi else OLDER)
    assert ("injection.no_hooks" in findings) is not takes_cdi
    if not takes_cdi:
        advised = {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"}
        assert advised["value"] in findings["injection.no_hooks"]["fix"]
        assert output_of(node, "vllm-0.10", LIBCUDA, [advised]) == HOST


@pytest.mark.usefixtures("takes_cdi")
def test_the_confined_agent_keeps_a_socket_that_its_daemon_has_deleted(node):
    link = "/run/gpunode-pods/nvidia/run_nvidia-persistenced_socket"
    node.vm.shell(f"""
        install -d -o nobody /run/nvidia-persistenced
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("{SOCKET}")'
        chown nobody {SOCKET}
    """)
    try:
        eventually("the link", lambda: not node.vm.shell(f"test -S {link}", check=False).returncode)
    finally:
        node.vm.shell("rm -r /run/nvidia-persistenced")

    assert node.vm.output(f"stat -c %F {link}") == "socket"


def libcuda_after_a_restart(node, pod):
    """Has kubelet start the pod's container from its stored reply, and returns what it loads."""
    container = node.container_id(pod)
    node.vm.shell(f"ctr --namespace k8s.io tasks kill --signal KILL {container}")
    eventually("a new container", lambda: node.container_id(pod) not in (None, container))
    return node.in_pod(pod, f"sh -c {shlex.quote(LIBCUDA)}").strip()


@pytest.mark.slow
def test_containers_restart_after_a_downgrade_an_upgrade_and_a_purge(node, takes_cdi, tmp_path):
    def install(name):
        node.vm.shell(f"dpkg --install /var/tmp/{name}.deb </dev/null")
        node.wait_until_served()

    node.vm.write("/var/tmp/first.deb", first_release(tmp_path).read_bytes())
    node.vm.write("/var/tmp/this.deb", package().read_bytes())
    # The first release does not know every key of today's profiles.
    profile = (tmp_path / "agent/gpunode/sim/profiles/h100x8.yaml").read_text()
    node.vm.write(PROFILE, profile.replace("550.163.01", driver.driver_version()))
    config, image = node.vm.read(CONFIG), cuda_images.image_name("vllm-0.10")
    with_our_hook = HOST if takes_cdi else OLDER
    of_this_release = node.start_pod(gpus=1, image=image)
    try:
        install("first")
        assert libcuda_after_a_restart(node, of_this_release) == OLDER
        of_the_first = node.start_pod(gpus=1, image=image)

        install("this")
        assert libcuda_after_a_restart(node, of_the_first) == with_our_hook

        node.vm.shell("dpkg --purge gpunode")
        assert libcuda_after_a_restart(node, of_this_release) == with_our_hook
    finally:
        node.vm.write(CONFIG, config)
        install("this")
        node.vm.shell("rm /var/tmp/first.deb /var/tmp/this.deb")
