"""Reads the file in which kubelet's device manager records its allocations.

Unlike the pod-resources API, the file is there before kubelet starts, and includes init containers
and pods that kubelet has yet to admit again. It keeps a pod that has ended until kubelet next
writes it, which happens after each allocation and each device list.
"""

import base64
import json
import re
import time
from functools import lru_cache
from itertools import chain

from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.kubelet.sockets import KUBELET_SOCKET, FileIdentity, identity
from gpunode.model import Allocation, AllocationState, ContainerEdits, Mount, group_by_hardware_id
from gpunode.util.processes import listener_pid
from gpunode.util.root import Root

FILE = f"{PLUGIN_DIRECTORY}/kubelet_internal_checkpoint"
# The kernel ends a lease that a process waits for after this long, by default.
LEASE_BREAK_SECONDS = 45
HOLD_POLL_INTERVAL = 0.2


class Checkpoint:
    """The allocations in kubelet's checkpoint file, as of the last `reload`."""

    def __init__(self, root: Root) -> None:
        self._path = root.path(FILE)
        # This changes whenever kubelet writes the file. It is None while there is no file.
        self.identity: FileIdentity = None
        # None while the file is missing or cannot be understood.
        self.allocations: list[Allocation] | None = None
        self._is_first_read = True

    def reload(self) -> None:
        """Reads the file, if it has changed or could not be read the last time.

        While kubelet is held at the file, opening it would end that hold. So the first read waits
        for kubelet's release, and a later one is left for the next call.
        """
        current = identity(self._path)
        if current != self.identity or (current and self.allocations is None):
            if self._is_first_read:
                self._wait_for_release(current)
            elif self._is_kubelet_held(current):
                return
            self.identity = current
            try:
                parsed = _parse(self._path.read_bytes())
                # Kubelet also rewrites the file after each device list. Keeping the same list
                # object lets callers see cheaply that nothing has changed.
                if self.allocations is None or set(parsed) != set(self.allocations):
                    self.allocations = parsed
            except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self.allocations = None
        self._is_first_read = False

    def _wait_for_release(self, file: FileIdentity) -> None:
        deadline = time.monotonic() + LEASE_BREAK_SECONDS
        while self._is_kubelet_held(file) and time.monotonic() < deadline:
            time.sleep(HOLD_POLL_INTERVAL)

    def _is_kubelet_held(self, file: FileIdentity) -> bool:
        # Reading /proc/locks is slow, and a kubelet that listens is past its checkpoint.
        if not file or listener_pid(str(self._path.with_name(KUBELET_SOCKET))):
            return False
        locks = Root().read("/proc/locks") or ""
        return bool(re.search(rf"LEASE +BREAKING .*:{file[0]} ", locks))


def _parse(data: bytes) -> list[Allocation]:
    return [
        Allocation(
            str(entry["ResourceName"]),
            device_ids,
            container=str(entry.get("ContainerName", "")),
            pod_uid=str(entry["PodUID"]),
            response=_parse_response(stored) if (stored := entry.get("AllocResp")) else None,
            state=AllocationState.UNCONFIRMED,
            is_checkpointed=True,
        )
        for entry in json.loads(data)["Data"]["PodDeviceEntries"] or ()
        # Kubelet stores the device IDs by NUMA node.
        for device_ids in group_by_hardware_id(map(str, chain(*entry["DeviceIDs"].values())))
    ]


@lru_cache(maxsize=1024)  # Pure-Python protobuf takes milliseconds for a response with many mounts.
def _parse_response(stored: str) -> ContainerEdits | None:
    # This import is late so that the agent loads protobuf while its workers start, and not before.
    from google.protobuf.message import DecodeError

    from gpunode.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse

    try:
        response = ContainerAllocateResponse.FromString(base64.b64decode(stored))
    except (DecodeError, ValueError):
        return None
    return ContainerEdits(
        dict(response.envs),
        tuple(
            Mount(mount.container_path, mount.host_path, mount.read_only)
            for mount in response.mounts
        ),
        {device.container_path: device.host_path for device in response.devices},
        dict(response.annotations),
        tuple(device.name for device in response.cdi_devices),
    )
