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
TIMEOUT = 300


def eventually(what, probe):
    return wait_for(what, probe, TIMEOUT, interval=1)


def problems(status):
    """Returns what the agent saw, for each problem id in its status."""
    return {problem["id"]: problem["seen"] for problem in status["problems"]}


class RunningPod:
    """A GPU pod's container and device nodes, as they are now, to be compared later."""

    def __init__(self, node, name):
        self.node, self.name = node, name
        self.container, self.devices = node.container_id(name), node.gpu_nodes_in(name)
        assert self.devices

    def assert_unharmed(self):
        assert self.node.container_id(self.name) == self.container
        for device in self.devices:
            # No driver is behind a simulated device node, so this error proves the access.
            assert "No such device" in self.node.in_pod(self.name, f"cat /dev/{device}")


class Node:
    def __init__(self):
        lab = Lab()
        self.vm, self.cluster = lab.vm, lab.cluster

    @property
    def labels(self):
        return self.cluster.get(f"nodes/{NODE}")["metadata"]["labels"]

    @property
    def rollout_state(self):
        """Whether the Node is cordoned, and the annotations that playbooks have left on it."""
        node = self.cluster.get(f"nodes/{NODE}")
        ours = {key for key in node["metadata"]["annotations"] if key.startswith("gpunode/")}
        return node["spec"].get("unschedulable", False), ours - {"gpunode/labels"}

    def wait_for_gpus(self, count, resource=RESOURCE):
        def allocatable():
            return self.cluster.get(f"nodes/{NODE}")["status"]["allocatable"].get(resource, "0")

        eventually(f"{count} allocatable of {resource}", lambda: allocatable() == str(count))

    def wait_for_condition(self, status):
        def find():
            conditions = self.cluster.get(f"nodes/{NODE}")["status"]["conditions"]
            wanted = {"type": "GpunodeUnhealthy", "status": status}.items()
            return next((found for found in conditions if wanted <= found.items()), None)

        return eventually(f"our condition to be {status}", find)

    def status(self):
        """The agent's status, or None while it does not answer."""
        return json.loads(self.vm.shell("gpunode status --json", check=False).stdout or "null")

    def boot_id(self):
        return self.vm.read("/proc/sys/kernel/random/boot_id")

    def wait_for_status(self, what, condition):
        def probe():
            status = self.status()
            return status if status and condition(status) else None

        return eventually(what, probe)

    def wait_until_served(self, count=8):
        """Waits until kubelet watches the agent, and the Node shows this many GPUs."""

        def is_served(status):
            found = [(row["healthy"], row["kubelet_connected"]) for row in status["resources"]]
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

    def start_pod(self, gpus, resource=RESOURCE, image=POD_IMAGE, name=None, **more_spec):
        container = {"name": "main", "image": image, "imagePullPolicy": "Never"}
        if gpus:
            container["resources"] = {"limits": {resource: gpus}}
        name = name or f"pod-{uuid.uuid4().hex[:8]}"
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

    def restart_container(self, pod):
        """Kills the pod's container, and waits until kubelet has started another."""
        container = self.container_id(pod)
        self.vm.shell(f"ctr --namespace k8s.io tasks kill --signal KILL {container}")
        eventually("a new container", lambda: self.container_id(pod) not in (None, container))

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
        """Returns the IDs of the pod's GPUs. Its device nodes must have the host's numbers."""
        numbers = "stat -c '%n %t:%T'"
        names = " ".join(f"/dev/{name}" for name in sorted(self.gpu_nodes_in(pod)))
        assert self.in_pod(pod, f"{numbers} {names}").strip() == self.vm.output(
            f"{numbers} {names}"
        )
        return [g["id"] for g in self.status()["gpus"] if g["device_nodes"][0] in names.split()]

    def delete_pods(self):
        self.cluster.request("DELETE", PODS)
        eventually("the pods to go", lambda: not self.cluster.get(PODS)["items"])
