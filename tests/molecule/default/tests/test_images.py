"""The common kinds of CUDA image, as pods of user 1000 on a read-only root, with no toolkit."""

import shlex

import pytest

from lab import cuda_images, driver
from lab.cuda_images import DRIVER_CHECK, HOST, LIBCUDA, OLDER, TRITON
from lab.node import PODS, PROFILE, RESOURCE, eventually
from lab.package import first_release, package
from lab.snapshots import WITH_NVIDIA_FILES, Snapshot

KINDS = ("python", "cuda", "vllm", "vllm-0.10")
SOCKET = "/run/nvidia-persistenced/socket"


def supports_cdi(node):
    """Returns whether pods get a CDI response, which they must unless containerd is too old."""
    return not node.vm.output("containerd --version").split()[2].lstrip("v").startswith("1.6")


def import_images(node):
    assert node.vm.shell("command -v nvidia-ctk nvidia-cdi-hook", check=False).stdout == ""
    node.vm.write("/var/tmp/images.tar", cuda_images.archive(KINDS))
    node.vm.shell("ctr --namespace k8s.io images import /var/tmp/images.tar")
    mode = "cdi" if supports_cdi(node) else "direct"
    node.wait_for_status(f"a {mode} response", lambda s: s["resources"][0]["reply"] == mode)


pytestmark = pytest.mark.starts_from(Snapshot("cuda-images", WITH_NVIDIA_FILES, import_images))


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


@pytest.mark.parametrize(
    ("kind", "script", "expected"),
    [
        ("python", TRITON, "/usr/lib/x86_64-linux-gnu/libcuda.so"),
        ("cuda", DRIVER_CHECK, "driver detected"),
        ("vllm", LIBCUDA, HOST),
    ],
    ids=KINDS[:3],
)
def test_an_image_finds_the_hosts_driver_under_either_response(node, kind, script, expected):
    assert output_of(node, kind, script) == expected


def test_an_image_that_goes_by_its_ld_cache_needs_cdi_or_the_doctors_advice(node):
    has_cdi = supports_cdi(node)
    findings = {finding["id"]: finding for finding in node.doctor()["findings"]}

    assert output_of(node, "vllm-0.10", LIBCUDA) == (HOST if has_cdi else OLDER)
    assert ("injection.no_hooks" in findings) is not has_cdi
    if not has_cdi:
        advised = {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"}
        assert advised["value"] in findings["injection.no_hooks"]["fix"]
        assert output_of(node, "vllm-0.10", LIBCUDA, [advised]) == HOST


def test_the_confined_agent_keeps_a_socket_that_its_daemon_has_deleted(node):
    link = "/run/gpunode-pods/nvidia/run_nvidia-persistenced_socket"
    node.vm.shell(f"""
        install -d -o nobody /run/nvidia-persistenced
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("{SOCKET}")'
        chown nobody {SOCKET}
    """)
    eventually("the link", lambda: not node.vm.shell(f"test -S {link}", check=False).returncode)
    node.vm.shell("rm -r /run/nvidia-persistenced")

    assert node.vm.output(f"stat -c %F {link}") == "socket"


def libcuda_after_a_restart(node, pod):
    """Returns the libcuda that the container loads when kubelet restarts it from the checkpoint."""
    node.restart_container(pod)
    return node.in_pod(pod, f"sh -c {shlex.quote(LIBCUDA)}").strip()


@pytest.mark.slow
def test_containers_restart_after_a_downgrade_an_upgrade_and_a_purge(node, tmp_path):
    def install(name):
        node.vm.shell(f"dpkg --install /var/tmp/{name}.deb </dev/null")
        node.wait_until_served()

    node.vm.write("/var/tmp/first.deb", first_release(tmp_path).read_bytes())
    node.vm.write("/var/tmp/this.deb", package().read_bytes())
    # The first release does not know every key of today's profiles.
    profile = (tmp_path / "agent/gpunode/sim/profiles/h100x8.yaml").read_text()
    node.vm.write(PROFILE, profile.replace("550.163.01", driver.driver_version()))
    image = cuda_images.image_name("vllm-0.10")
    with_our_hook = HOST if supports_cdi(node) else OLDER
    of_this_release = node.start_pod(gpus=1, image=image)
    install("first")
    assert libcuda_after_a_restart(node, of_this_release) == OLDER
    of_the_first = node.start_pod(gpus=1, image=image)

    install("this")
    assert libcuda_after_a_restart(node, of_the_first) == with_our_hook

    node.vm.shell("dpkg --purge gpunode")
    assert libcuda_after_a_restart(node, of_this_release) == with_our_hook
