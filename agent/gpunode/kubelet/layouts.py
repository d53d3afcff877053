"""Where each distribution of Kubernetes keeps kubelet and its files."""

from dataclasses import dataclass
from enum import Enum

KUBECONFIGS = (
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/k0s/kubelet.conf",
    "/var/snap/microk8s/current/credentials/kubelet.config",
    "/var/lib/kubelet/kubeconfig",
)
UNIT_DIRECTORIES = (
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
# These are in the order in which kubeadm's unit passes their flags. The last is kubespray's.
ENVIRONMENT_FILES = (
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
    "/etc/kubernetes/kubelet.env",
)
CONFIG_FILES = ("/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet-config.yaml")
MICROK8S_ARGUMENTS = "/var/snap/microk8s/current/args/kubelet"
SNAP_VARIABLES = {
    "SNAP_DATA": "/var/snap/microk8s/current",
    "SNAP_COMMON": "/var/snap/microk8s/common",
}
DEFAULT_ROOT_DIRECTORY = "/var/lib/kubelet"
# This does not move with --root-dir.
DEFAULT_CERTIFICATE_DIRECTORY = "/var/lib/kubelet/pki"


class Distribution(str, Enum):
    """A distribution of Kubernetes. PLAIN is a kubelet on its own, as with kubeadm or kubespray."""

    PLAIN = "kubelet"
    K3S = "k3s"
    RKE2 = "RKE2"
    K0S = "k0s"
    MICROK8S = "MicroK8s"


@dataclass(frozen=True)
class DistributionLayout:
    """Where a distribution keeps its files. In a path, "{data}" stands for its data directory."""

    program: str
    units: tuple[str, ...]
    kubeconfigs: tuple[str, ...]
    data_directory: str | None = None
    root_directory: str = DEFAULT_ROOT_DIRECTORY
    runtime_endpoint: str | None = None
    drop_ins: str | None = None


def _rancher(name: str, units: tuple[str, ...]) -> DistributionLayout:
    return DistributionLayout(
        program=name,
        units=units,
        kubeconfigs=("{data}/agent/kubelet.kubeconfig",),
        data_directory=f"/var/lib/rancher/{name}",
        runtime_endpoint="/run/k3s/containerd/containerd.sock",
        drop_ins="{data}/agent/etc/kubelet.conf.d",
    )


LAYOUTS = {
    Distribution.K3S: _rancher("k3s", ("k3s.service", "k3s-agent.service")),
    Distribution.RKE2: _rancher("rke2", ("rke2-server.service", "rke2-agent.service")),
    Distribution.K0S: DistributionLayout(
        program="k0s",
        units=("k0sworker.service", "k0scontroller.service"),
        kubeconfigs=("{data}/kubelet.conf",),
        data_directory="/var/lib/k0s",
        root_directory="{data}/kubelet",
        runtime_endpoint="/run/k0s/containerd.sock",
    ),
    Distribution.MICROK8S: DistributionLayout(
        program="/snap/bin/microk8s",
        units=("snap.microk8s.daemon-kubelite.service",),
        kubeconfigs=("{data}/credentials/kubelet.config",),
        data_directory=SNAP_VARIABLES["SNAP_DATA"],
        root_directory="/var/snap/microk8s/common/var/lib/kubelet",
        runtime_endpoint="/var/snap/microk8s/common/run/containerd.sock",
    ),
    Distribution.PLAIN: DistributionLayout(
        program="kubelet",
        units=("kubelet.service",),
        kubeconfigs=("/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/kubeconfig"),
    ),
}
