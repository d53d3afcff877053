"""The Node of a scratch host, on a real API server."""

import contextlib
import uuid

from helpers.tools import need
from lab.cluster import Cluster, kubeconfig
from lab.support import wait_for

CREDENTIALS = "/var/lib/pki/kubelet-client-current.pem"


@contextlib.contextmanager
def running_cluster(directory):
    """Runs etcd and the API server, and yields the cluster with its certificate authority."""
    need("micromamba")
    cluster = Cluster(directory)
    try:
        yield cluster, cluster.start()
    finally:
        cluster.stop()


class Node:
    def __init__(self, root, cluster, authority):
        self.root, self.cluster, self.authority = root, cluster, authority
        self.name = f"node-{uuid.uuid4().hex[:8]}"

    def join(self, server=None, signer=None):
        """Gives the host a kubelet's kubeconfig and certificate, without creating the Node."""
        files = {
            CREDENTIALS: (signer or self.authority).issue_node(self.name),
            "/etc/kubernetes/kubelet.conf": kubeconfig(
                server or self.cluster.url, self.authority.certificate, CREDENTIALS
            ),
        }
        for name, text in files.items():
            (self.root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name[1:]).write_text(text)
        return self

    def register(self, labels=None):
        """Creates the Node object, as kubelet does."""
        self.cluster.request("POST", "nodes", {"metadata": {"name": self.name, "labels": labels}})
        return self

    @property
    def metadata(self):
        return self.cluster.get(f"nodes/{self.name}")["metadata"]

    def label(self, key, value):
        self.cluster.request("PATCH", f"nodes/{self.name}", {"metadata": {"labels": {key: value}}})

    def set_status(self, **status):
        self.cluster.request("PATCH", f"nodes/{self.name}/status", {"status": status})

    def wait_for_condition(self, status):
        def find():
            conditions = self.cluster.get(f"nodes/{self.name}")["status"].get("conditions", ())
            wanted = {"type": "GpunodeUnhealthy", "status": status}.items()
            return next(
                (condition for condition in conditions if wanted <= condition.items()), None
            )

        return wait_for(f"the condition to be {status}", find)

    def events(self):
        listed = self.cluster.get(f"events?fieldSelector=involvedObject.name={self.name}")["items"]
        return {event["reason"]: event for event in listed}

    def wait_for_label(self, key, value):
        wait_for(f"{key}={value}", lambda: self.metadata.get("labels", {}).get(key) == value)
        return self.metadata["labels"]
