"""A pod gets a working driver with no toolkit, on each series of containerd."""

import base64
import json
from dataclasses import replace
from functools import partial

import pytest

from gpunode.sim.profile import dump_profile
from helpers.hosts import profile, with_gpu
from lab.containerd import containerd_binaries
from lab.driver import GLIBC_IMAGE, driver_version, packed
from lab.node import PODS, PROFILE
from lab.snapshots import WITH_NVIDIA_FILES, Snapshot

CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")
CONTAINERD_CONFIG = "/etc/containerd/config.toml"


def containerd_version(node):
    return node.vm.output("containerd --version").split()[2].removeprefix("v")


def replace_containerd(series, node):
    """Replaces the host's containerd with another series, which gets a fresh store."""
    if containerd_version(node).startswith(series):
        pytest.skip("it is the installed one")
    files = {f"/usr/bin/{name}": containerd_binaries(series) / name for name in PROGRAMS}
    config = node.vm.read(CONTAINERD_CONFIG)
    if "enable_cdi" not in config:
        config = config.replace("sandbox_image", "enable_cdi = true\nsandbox_image")
    node.vm.write("/var/tmp/containerd.tgz", packed(files))
    node.vm.shell(f"""
        systemctl stop kubelet containerd
        rm -rf {" ".join(files)} /var/lib/containerd /etc/containerd
    """)
    node.vm.write(CONTAINERD_CONFIG, config)
    node.vm.shell("""
        tar -xzf /var/tmp/containerd.tgz -C /
        systemctl start containerd
        for image in /srv/pod-image.tar /var/tmp/glibc.tar; do
            ctr --namespace k8s.io images import $image
        done
        systemctl start kubelet
    """)
    assert containerd_version(node).startswith(series)


def on_containerd(series):
    prepare = partial(replace_containerd, series)
    snapshot = Snapshot(f"containerd-{series}", WITH_NVIDIA_FILES, prepare)
    return pytest.param(series, marks=[pytest.mark.slow, pytest.mark.starts_from(snapshot)])


@pytest.fixture(
    params=[
        pytest.param("installed", marks=pytest.mark.starts_from(WITH_NVIDIA_FILES)),
        *map(on_containerd, ("1.6", "1.7", "2")),
    ]
)
def has_cdi(node):
    """Whether this series of containerd has CDI. It waits until the agent has found the same."""
    has_cdi = not containerd_version(node).startswith("1.6")

    def agrees(status):
        return status["cdi"]["usable"] if has_cdi else "1.6" in (status["cdi"]["obstacle"] or "")

    node.wait_until_served()
    node.wait_for_status("the agent to know the runtime", agrees)
    return has_cdi


def test_a_glibc_pod_loads_the_driver_and_reaches_only_its_own_gpus(node, has_cdi):
    pod, bystander = (node.start_pod(gpus, image=GLIBC_IMAGE) for gpus in (2, 0))

    uid = node.cluster.get(f"{PODS}/{pod}")["metadata"]["uid"]
    entries = json.loads(node.vm.read(CHECKPOINT))["Data"]["PodDeviceEntries"]
    [entry] = (entry for entry in entries if entry["PodUID"] == uid)
    allocated = {device for ids in entry["DeviceIDs"].values() for device in ids}
    assert (b"k8s.device-plugin" in base64.b64decode(entry["AllocResp"])) is has_cdi
    assert set(node.gpu_ids_in(pod)) == allocated
    environment = node.in_pod(pod, "env").splitlines()
    assert {"LD_LIBRARY_PATH=/opt/the-images-own", "NVIDIA_VISIBLE_DEVICES=void"} < {*environment}

    load = "env LD_PRELOAD=libcuda.so.1 /bin/cat /proc/self/maps"
    assert "/usr/lib/x86_64-linux-gnu/libcuda.so.1" in node.in_pod(pod, load)
    # It says this only once it has loaded NVML, and found no driver behind the nodes.
    assert "Failed to initialize NVML" in node.in_pod(pod, "env nvidia-smi")
    assert "cannot be preloaded" in node.in_pod(bystander, load)
    assert node.gpu_nodes_in(bystander) == set()

    node.vm.shell("systemctl daemon-reload")

    own = {int(name[6:]) for name in node.gpu_nodes_in(pod) if name[6:].isdecimal()}
    other = min(set(range(8)) - own)
    assert "No such device" in node.in_pod(pod, f"cat /dev/nvidia{min(own)}")
    forge = f"sh -c '/bin/busybox mknod /dev/other c 120 {other} && /bin/cat /dev/other'"
    assert "not permitted" in node.in_pod(pod, forge)


@pytest.mark.usefixtures("has_cdi")
def test_a_container_that_restarts_after_the_minors_have_shifted_gets_the_same_gpu(node):
    pod = node.start_pod(gpus=1)
    held, nodes = node.gpu_ids_in(pod), node.gpu_nodes_in(pod)
    shifted = replace(profile("h100x8"), driver_version=driver_version())
    for position, gpu in enumerate(shifted.gpus):
        shifted = with_gpu(shifted, position, identity={"minor": (gpu.identity.minor + 1) % 8})

    node.vm.write(PROFILE, dump_profile(shifted))
    # What a reboot does to our paths, without its race between kubelet and every plugin.
    node.vm.shell("""
        systemctl stop gpunode
        rm -r /dev/gpunode /run/gpunode-pods /run/cdi/*
        systemctl start gpunode
    """)
    node.restart_container(pod)

    assert node.gpu_nodes_in(pod) != nodes
    assert node.gpu_ids_in(pod) == held
    assert "nvidia-smi" in node.in_pod(pod, "ls /usr/bin")
