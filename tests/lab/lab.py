"""The VM and the control plane, joined into a one-node cluster."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from lab import kubeadm
from lab.binaries import kubernetes_binaries
from lab.cluster import ADDRESS_IN_VM, Cluster
from lab.image import image
from lab.support import PROJECT, progress, wait_for
from lab.vm import SSH_OPTIONS, Vm

NODE = "gpu-1"
# The snapshot of a host that has kubelet and kubeadm, but has not joined the cluster.
UNJOINED_HOST = "unjoined"
# The snapshot of a node that has joined the cluster, and that no playbook has touched.
BARE_HOST = "bare"


class Lab:
    directory = PROJECT / "build/lab"
    inventory = directory / "inventory.json"
    original_files = directory / "original-files"

    def __init__(self):
        self.cluster = Cluster(self.directory / "cluster")
        self.vm = Vm(self.directory / "vm")

    def up(self, suite):
        self.down()
        try:
            self._start(suite)
        except BaseException:
            self.down()
            raise

    def down(self):
        """End every process and delete everything but the logs."""
        self.vm.stop()
        self.cluster.stop()
        logs = self.directory.with_name("lab-logs")
        for log in self.directory.glob("*/*.log"):
            logs.mkdir(exist_ok=True)
            log.replace(logs / log.name)
        shutil.rmtree(self.directory, ignore_errors=True)

    def save(self, name):
        """Saves the VM's memory and disk, and the cluster's objects, as one snapshot."""
        self.vm.monitor("stop")
        self.vm.monitor(f"savevm {name}")
        self.cluster.save(name)
        self.restore(name)

    def has_saved(self, name):
        return self.cluster.has_saved(name)

    def restore(self, name):
        """Returns the VM and the cluster to a snapshot, and lets them run on from there."""
        self.vm.monitor("stop")
        with ThreadPoolExecutor() as executor:
            loaded = executor.submit(self.vm.monitor, f"loadvm {name}")
            self.cluster.restore(name)
            loaded.result()
        self.vm.monitor("cont")
        # The guest's clock went back, and the API server has forgotten the guest's connections.
        self.vm.shell(f"date --set @{time.time()}; ss --kill dst {ADDRESS_IN_VM}")

    def join(self):
        """Runs `kubeadm join` in the VM, and waits until the Node is Ready."""
        kubeadm.join(self.vm, self.cluster)
        wait_for("the Node to be Ready", self._node_is_ready, timeout=600, interval=1)

    def _start(self, suite):
        disk = image(suite)
        started = time.monotonic()
        progress("starting the control plane")
        self.cluster.start()
        self.cluster.start_controllers()
        kubeadm.prepare_cluster(self.cluster)
        progress(f"booting {suite}")
        self.vm.boot(disk, self.cluster.port)
        self.vm.shell("""
            systemctl start containerd
            ctr --namespace k8s.io images import /srv/pod-image.tar
            apt-get update
        """)
        self._write_inventory()
        self.save(UNJOINED_HOST)
        progress("joining the node")
        self.join()
        self.original_files.write_text(self.vm.list_files())
        self.save(BARE_HOST)
        progress(f"{NODE} is Ready after {time.monotonic() - started:.0f} s")

    def _write_inventory(self):
        login = self.vm.login
        host = {
            "ansible_host": login["address"],
            "ansible_port": login["port"],
            "ansible_user": login["user"],
            "ansible_ssh_private_key_file": login["identity_file"],
            "ansible_ssh_common_args": " ".join(SSH_OPTIONS),
            "ansible_timeout": 120,
            "gpunode_agent_config": {"simulate": "h100x8"},
            "gpunode_verify_timeout": 300,
            "gpunode_common_kubeconfig": str(self.cluster.directory / "admin.kubeconfig"),
            "gpunode_common_kubectl": str(kubernetes_binaries() / "kubectl"),
        }
        self.inventory.write_text(json.dumps({"gpu_nodes": {"hosts": {NODE: host}}}))

    def _node_is_ready(self):
        self.cluster.daemons.check()
        return any(
            (condition["type"], condition["status"]) == ("Ready", "True")
            for node in self.cluster.get("nodes")["items"]
            for condition in node["status"].get("conditions", [])
        )
