"""Finding kubelet and its settings, for each distribution of Kubernetes."""

import os

import pytest

from gpunode.kubelet.discovery import Kubelet, find_kubelet
from gpunode.kubelet.layouts import Distribution
from helpers.runtime_host import host

__all__ = ["host"]

SETTINGS = "cgroupDriver: systemd\ncontainerRuntimeEndpoint: unix:///run/from-file.sock\n"


def test_a_host_without_kubelet(host):
    assert find_kubelet(host.root) == Kubelet()


def test_flags_override_drop_ins_which_override_the_config_file(host):
    host.write("/etc/k.yaml", SETTINGS)
    host.write("/etc/k.d/10-a.conf", '{"cgroupDriver": "cgroupfs"}')
    host.write("/etc/k.d/20-a.conf.bak", "cgroupDriver: ignored")
    flags = ["--config", "/etc/k.yaml", "--config-dir=/etc/k.d", "--root-dir=/a", "--root-dir=/b"]
    host.kubelet(*flags, "--kubeconfig=/k", "--container-runtime-endpoint=unix:///run/flag.sock")
    assert find_kubelet(host.root) == Kubelet(
        unit="kubelet.service",
        pid=700,
        installed=True,
        root_directory="/b",
        kubeconfig="/k",
        runtime_endpoint="/run/flag.sock",
        cgroup_driver="cgroupfs",
    )


def test_a_stopped_kubelet_is_read_from_kubeadm_s_files(host):
    host.write("/usr/lib/systemd/system/kubelet.service", "")
    host.write("/etc/kubernetes/kubelet.conf", "")
    host.write("/var/lib/kubelet/config.yaml", SETTINGS)
    host.write(
        "/var/lib/kubelet/kubeadm-flags.env",
        'KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=unix:///run/crio/crio.sock --v=2"\n',
    )
    host.write(
        "/etc/default/kubelet", "# it's off: --root-dir=/no\nKUBELET_EXTRA_ARGS=--root-dir=/d\r\n"
    )
    assert find_kubelet(host.root) == Kubelet(
        unit="kubelet.service",
        installed=True,
        root_directory="/d",
        kubeconfig="/etc/kubernetes/kubelet.conf",
        runtime_endpoint="/run/crio/crio.sock",
        cgroup_driver="systemd",
    )


def test_a_kubelet_that_is_exiting_is_read_as_a_stopped_one(host):
    host.write("/usr/lib/systemd/system/kubelet.service", "")
    host.write("/var/lib/kubelet/config.yaml", "resolvConf: /run/resolv.conf\n")
    host.kubelet("--config=/var/lib/kubelet/config.yaml")
    host.write("/proc/700/cmdline", "")

    kubelet = find_kubelet(host.root)

    assert (kubelet.pid, kubelet.resolv_conf) == (None, "/run/resolv.conf")


def test_kubespray_s_flags_span_lines(host):
    host.script("/usr/local/bin/kubelet")
    host.write(
        "/etc/kubernetes/kubelet.env", 'KUBELET_ARGS="--v=2 \\\n--config=/etc/k.yaml \\\n "\n'
    )
    host.write("/etc/k.yaml", SETTINGS)
    assert find_kubelet(host.root).runtime_endpoint == "/run/from-file.sock"


@pytest.mark.parametrize("owner", [{"uid": 1000}, {"nested": True}])
def test_a_user_s_or_a_container_s_kubelet_is_not_the_host_s(host, owner):
    host.process(9, "kubelet", "kubelet", **owner)
    assert not find_kubelet(host.root).installed


@pytest.mark.parametrize("text", ["{", "- a list", "cgroupDriver: {a: b}", "\0\udcff", None])
def test_a_broken_config_file_loses_only_its_own_values(host, text):
    host.kubelet("--config=/etc/k.yaml", "--root-dir")
    if text is None:
        os.mkfifo(host.path("/etc/k.yaml"))
    else:
        host.write("/etc/k.yaml", text)
    assert find_kubelet(host.root) == Kubelet(unit="kubelet.service", pid=700, installed=True)


def test_k3s(host):
    host.process(5, "k3s", "k3s", "kubectl", "get", "pods")
    host.process(6, "k3s-agent", "/usr/local/bin/k3s agent", unit="k3s-agent.service")
    host.write("/etc/rancher/k3s/config.yaml", "data-dir: /k3s\nkubelet-arg:\n- root-dir=/pods\n")
    host.write("/k3s/agent/kubelet.kubeconfig", "")
    host.write("/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf", "cgroupDriver: systemd")
    assert find_kubelet(host.root) == Kubelet(
        Distribution.K3S,
        unit="k3s-agent.service",
        pid=6,
        installed=True,
        root_directory="/pods",
        kubeconfig="/k3s/agent/kubelet.kubeconfig",
        runtime_endpoint="/run/k3s/containerd/containerd.sock",
        cgroup_driver="systemd",
        data_directory="/k3s",
    )


@pytest.mark.parametrize(
    ("distribution", "unit", "kubeconfig"),
    [
        (Distribution.RKE2, "rke2-agent.service", "/data/agent/kubelet.kubeconfig"),
        (Distribution.K0S, "k0sworker.service", "/data/kubelet.conf"),
    ],
)
def test_a_kubelet_that_a_distribution_has_started(host, distribution, unit, kubeconfig):
    host.process(6, "kubelet", "kubelet", f"--kubeconfig={kubeconfig}", unit=unit)
    found = find_kubelet(host.root)
    assert (found.distribution, found.unit, found.data_directory) == (distribution, unit, "/data")


def test_microk8s(host):
    host.process(6, "kubelite", "/snap/microk8s/7/kubelite")
    host.write(
        "/var/snap/microk8s/current/args/kubelet",
        "--kubeconfig=${SNAP_DATA}/credentials/kubelet.config\n--root-dir=${SNAP_COMMON}/k\n",
    )
    found = find_kubelet(host.root)
    assert found.kubeconfig == "/var/snap/microk8s/current/credentials/kubelet.config"
    assert found.root_directory == "/var/snap/microk8s/common/k"


def test_the_enabled_one_of_two_installed_distributions_is_chosen(host):
    host.script("/usr/local/bin/k3s")
    host.write("/var/lib/rancher/k3s/agent/kubelet.kubeconfig", "")
    assert find_kubelet(host.root).distribution is Distribution.K3S
    host.write("/etc/systemd/system/multi-user.target.wants/kubelet.service", "")
    assert find_kubelet(host.root).distribution is Distribution.PLAIN
