"""Kubelet's device manager as plain values, for tests on the manual clock.

It follows pkg/kubelet/cm/devicemanager/manager.go and the pod-resources server. It knows nothing of
what the agent expects.
"""

import base64
import itertools
import json
import os
import shutil
from dataclasses import dataclass

from gpunode.kubelet import PLUGIN_DIRECTORY, checkpoint, pod_resources
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import Allocation


@dataclass(eq=False)
class Pod:
    """A pod with one device, and the Allocate response that kubelet stores for it."""

    number: int
    resource: str
    device_id: str
    response: bytes
    # Only its init container has the device, so the pod-resources API does not show that.
    is_init_only: bool = False

    @property
    def uid(self):
        return f"{self.number:08x}-0000-0000-0000-000000000000"

    @property
    def name(self):
        return f"ml/pod-{self.number}"

    @property
    def key(self):
        return self.resource, self.device_id


class ModelKubelet:
    """Kubelet's allocations, checkpoint and pod list, with the pods' processes and logs."""

    def __init__(self, root):
        self._root = root
        self._numbers = itertools.count(1)
        self.is_running = self.has_received_pods = self.api_hangs = self.disk_is_full = False
        # The pods that the API server has for this node.
        self.pods = []
        # The device manager's allocations. It keeps ended pods until an Allocate or a List frees
        # them.
        self.allocated = []
        self._stored, self.has_checkpoint = [], False
        self.healthy = {}

    def start(self):
        self.is_running, self.has_received_pods, self.healthy = True, False, {}
        self.allocated = list(self._stored)
        for path in (
            f"/var/lib/kubelet/{pod_resources.SOCKET}",
            f"{PLUGIN_DIRECTORY}/kubelet.sock",
        ):
            self._write(path, "")

    def stop(self):
        self.is_running, self.healthy = False, {}

    def receive_list(self, resource, encoded):
        devices = api.ListAndWatchResponse.FromString(encoded).devices
        ids = [device.id for device in devices]
        assert len(ids) == len(set(ids))
        self.healthy[resource] = {device.id for device in devices if device.health == "Healthy"}
        self.write_checkpoint()

    def available(self):
        """Returns each resource and ID that kubelet could choose for a new pod."""
        taken = {pod.key for pod in self.allocated if pod in self.pods}
        listed = {
            (resource, device_id) for resource, ids in self.healthy.items() for device_id in ids
        }
        return sorted(listed - taken)

    def add_pod(self, resource, device_id, response, is_init_only):
        self._free_ended_pods()
        pod = Pod(next(self._numbers), resource, device_id, response, is_init_only)
        self.pods.append(pod)
        self.allocated.append(pod)
        self.write_checkpoint()
        self._root.path(_log_directory(pod)).mkdir(parents=True)
        self.run(pod)
        return pod

    def run(self, pod):
        self._write(f"/proc/{pod.number}/cgroup", f"0::/kubepods/besteffort/pod{pod.uid}/a")

    def is_alive(self, pod):
        return self._root.exists(f"/proc/{pod.number}")

    def kill(self, pod):
        shutil.rmtree(self._root.path(f"/proc/{pod.number}"), ignore_errors=True)

    def end(self, pod):
        self.kill(pod)
        self._root.path(_log_directory(pod)).rmdir()
        self.pods.remove(pod)

    def list_pods(self):
        if not self.has_received_pods:
            return {}
        self._free_ended_pods()
        return {
            pod.name: [Allocation(pod.resource, (pod.device_id,), pod.name, "main", is_listed=True)]
            if pod in self.allocated and not pod.is_init_only
            else []
            for pod in self.pods
        }

    def is_in_checkpoint(self, pod):
        return pod in self._stored

    def write_checkpoint(self):
        if self.disk_is_full:
            return
        self._stored, self.has_checkpoint = list(self.allocated), True
        entries = [
            {
                "PodUID": pod.uid,
                "ContainerName": "init" if pod.is_init_only else "main",
                "ResourceName": pod.resource,
                "DeviceIDs": {"-1": [pod.device_id]},
                "AllocResp": base64.b64encode(pod.response).decode(),
            }
            for pod in self._stored
        ]
        self._write(checkpoint.FILE, json.dumps({"Data": {"PodDeviceEntries": entries or None}}))

    def lose_checkpoint(self, is_damaged):
        self._stored, self.has_checkpoint = [], False
        self._root.path(checkpoint.FILE).unlink(missing_ok=True)
        if is_damaged:
            self._write(checkpoint.FILE, "\0\0")

    def _free_ended_pods(self):
        self.allocated = [pod for pod in self.allocated if pod in self.pods]

    def _write(self, host_path, text):
        path = self._root.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        # Steps follow one another faster than the file system's clock ticks.
        os.utime(path, ns=(0, next(self._numbers)))


class ModelClient(pod_resources.PodResourcesClient):
    """The agent's client of the pod-resources API, with the model in place of the socket."""

    def __init__(self, root, clock, kubelet):
        super().__init__(root, clock)
        self._kubelet = kubelet

    async def locate(self):
        pass

    async def list_pods(self):
        self.was_listening = self._kubelet.is_running
        is_silent = self._kubelet.api_hangs or not self._kubelet.is_running
        return None if is_silent else self._kubelet.list_pods()


def _log_directory(pod):
    return f"/var/log/pods/{pod.name.replace('/', '_')}_{pod.uid}"
