"""Things to do to the lab's node, and to ask of it."""

import json
import uuid

from lab.image import POD_IMAGE
from lab.lab import NODE, Lab
from lab.support import LabError, wait_for

RESOURCE = "nvidia.com/gpu"
PODS = "namespaces/default/pods"
CONFIG = "/etc/gpunode/config.yaml"
PROFILE = "/run/real-driver.yaml"
PATIENCE = 300


def eventually(what, probe):
    return wait_for(what, probe, PATIENCE, interval=1)


class Node:
    def __init__(self):
        lab = Lab()
        self.vm, self.cluster = lab.vm, lab.cluster

    @property
    def labels(self):
        return self.cluster.get(f"nodes/{NODE}")["metadata"]["labels"]

    def wait_for_gpus(self, count, resource=RESOURCE):
        def allocatable():
            return self.cluster.get(f"nodes/{NODE}")["status"]["allocatable"].get(resource, "0")

        eventually(f"{count} allocatable of {resource}", lambda: allocatable() == str(count))

    def wait_for_condition(self, status):
        def find():
            conditions = self.cluster.get(f"nodes/{NODE}")["status"]["conditions"]
            wanted = {"type": "GpunodeUnhealthy", "status": status}.items()
            return next((each for each in conditions if wanted <= each.items()), None)

        return eventually(f"our condition to be {status}", find)

    def status(self):
        """The agent's status, or None while it does not answer."""
        return json.loads(self.vm.shell("gpunode status --json", check=False).stdout or "null")

    def wait_for_status(self, what, condition):
        def probe():
            status = self.status()
            return status if status and condition(status) else None

        return eventually(what, probe)

    def wait_until_served(self, count=8):
        """Until kubelet watches the agent, and the Node shows it."""

        def is_served(status):
            found = [(each["healthy"], each["kubelet_connected"]) for each in status["resources"]]
            return found == [(count, True)]

        self.wait_for_status("kubelet to watch the agent", is_served)
        self.wait_for_gpus(count)

    def unit(self, name, key):
        return self.vm.output(f"systemctl show --value --property={key} {name}")

    def open_files_limits(self, unit):
        pid = self.unit(unit, "MainPID")
        return self.vm.output(f"prlimit --pid {pid} --nofile --noheadings -o SOFT,HARD").split()

    def doctor(self):
        return json.loads(self.vm.shell("gpunode doctor --json --timeout=200", check=False).stdout)

    def start_pod(self, gpus, resource=RESOURCE, image=POD_IMAGE, **more_spec):
        container = {"name": "main", "image": image, "imagePullPolicy": "Never"}
        if gpus:
            container["resources"] = {"limits": {resource: gpus}}
        name = f"pod-{uuid.uuid4().hex[:8]}"
        spec = {"containers": [container], "hostNetwork": True, "terminationGracePeriodSeconds": 0}
        self.cluster.request("POST", PODS, {"metadata": {"name": name}, "spec": spec | more_spec})
        eventually(f"{name} to run", lambda: self.container_id(name))
        return name

    def container_id(self, pod):
        status = self.cluster.get(f"{PODS}/{pod}")["status"]
        if status["phase"] == "Failed":
            raise LabError(f"{pod} failed: {status.get('message')}")
        for container in status.get("containerStatuses", []):
            if "running" in container["state"]:
                return container["containerID"].removeprefix("containerd://")
        return None

    def in_pod(self, pod, command):
        """Run a busybox command in the pod, and return all that it prints."""
        execute = f"ctr --namespace k8s.io tasks exec --exec-id {uuid.uuid4().hex}"
        done = self.vm.shell(
            f"{execute} {self.container_id(pod)} /bin/busybox {command}", check=False
        )
        return done.stdout + done.stderr

    def gpu_nodes_in(self, pod):
        return {name for name in self.in_pod(pod, "ls /dev").split() if name.startswith("nvidia")}

    def gpu_ids_in(self, pod):
        """By the names of its nodes, each of which must have the number that the host's has."""
        numbers = "stat -c '%n %t:%T'"
        names = " ".join(f"/dev/{name}" for name in sorted(self.gpu_nodes_in(pod)))
        assert self.in_pod(pod, f"{numbers} {names}").strip() == self.vm.output(
            f"{numbers} {names}"
        )
        return [g["id"] for g in self.status()["gpus"] if g["device_nodes"][0] in names.split()]

    def delete_pods(self):
        self.cluster.request("DELETE", PODS)
        eventually("the pods to go", lambda: not self.cluster.get(PODS)["items"])
