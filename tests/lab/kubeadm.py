"""Joins the VM to the lab's cluster with kubeadm.

`kubeadm init` would run the control plane from images, which the lab cannot pull. So the control
plane is started without it, and only the phases that prepare a cluster for joining nodes are run.
"""

import yaml

from lab.binaries import kubernetes_binaries
from lab.cluster import ADDRESS_IN_VM
from lab.support import run

ENDPOINT = f"{ADDRESS_IN_VM}:6443"
KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"
API_VERSION = "kubeadm.k8s.io/v1beta4"


def prepare_cluster(cluster):
    """Uploads kubeadm's and kubelet's configuration, and creates a bootstrap token."""
    here, kubeadm = cluster.directory, kubernetes_binaries() / "kubeadm"
    documents = [
        {
            "apiVersion": API_VERSION,
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": ADDRESS_IN_VM},
            "nodeRegistration": {"criSocket": "unix:///run/containerd/containerd.sock"},
        },
        {
            "apiVersion": API_VERSION,
            "kind": "ClusterConfiguration",
            "controlPlaneEndpoint": ENDPOINT,
            # Without a version, kubeadm would look up the latest one on the internet.
            "kubernetesVersion": run(kubeadm, "version", "--output=short").stdout.strip(),
        },
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "imageGCHighThresholdPercent": 100,
            "nodeStatusUpdateFrequency": "4s",
        },
    ]
    (here / "kubeadm.yaml").write_text(yaml.safe_dump_all(documents))
    options = [f"--config={here}/kubeadm.yaml", f"--kubeconfig={here}/admin.kubeconfig"]
    run(kubeadm, "init", "phase", "upload-config", "all", *options)
    run(kubeadm, "init", "phase", "bootstrap-token", *options)

    # That phase publishes the server of the administrator's kubeconfig, which the VM cannot reach.
    info = "namespaces/kube-public/configmaps/cluster-info"
    published = cluster.get(info)["data"]["kubeconfig"].replace(cluster.url, f"https://{ENDPOINT}")
    cluster.request("PATCH", info, {"data": {"kubeconfig": published}})
    command = run(kubeadm, "token", "create", "--print-join-command", "--ttl=0", options[1]).stdout
    (here / "join").write_text(command.replace(f"127.0.0.1:{cluster.port}", ENDPOINT))


def join(vm, cluster):
    """Runs the command that `kubeadm token create --print-join-command` printed."""
    vm.shell((cluster.directory / "join").read_text())
