"""What kubelet is offered."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from gpunode.model.hardware import Inventory
from gpunode.model.injection import ContainerEdits
from gpunode.model.problems import Problem

REPLICA_MARK = "::"
# The most that one resource may have, since kubelet takes a list of up to 4 MiB.
MAX_DEVICES = 32_000
# In an MPS client's response. Kubelet stores it with the pod, so it outlasts the loss of our files.
MPS_REPLICAS_ANNOTATION = "gpunode/mps-replicas"


class Sharing(str, Enum):
    NONE = "none"
    TIME_SLICING = "time-slicing"
    MPS = "mps"


@dataclass(frozen=True)
class ResourceConfig:
    """What a pod relies on, and so cannot change under it."""

    resource: str
    sharing: Sharing = Sharing.NONE
    replicas: int = 1

    def device_ids(self, hardware_id: str) -> list[str]:
        if self.sharing is Sharing.NONE:
            return [hardware_id]
        return [f"{hardware_id}{REPLICA_MARK}{number}" for number in range(self.replicas)]

    def has_device(self, hardware_id: str, device_id: str) -> bool:
        """Returns whether `device_ids` has this one, without making that list."""
        if self.sharing is Sharing.NONE:
            return device_id == hardware_id
        own, _, number = device_id.partition(REPLICA_MARK)
        is_number = re.fullmatch("0|[1-9][0-9]{0,8}", number) is not None
        return own == hardware_id and is_number and int(number) < self.replicas


@dataclass(frozen=True)
class Device:
    """A GPU or a slice: what a container gets, alone or as one of its replicas."""

    id: str
    gpu_id: str
    # `0`, or `0:1` for a slice.
    index: str
    # The name under which its vendor's own plugin offers it.
    default_resource: str
    # None: it is not offered.
    config: ResourceConfig | None = None
    numa_node: int | None = None
    device_nodes: tuple[str, ...] = ()
    fault: Problem | None = None
    is_packed: bool = False
    is_one_per_container: bool = False
    withdraws_all: bool = False
    # A reply may name it by its index, and is then wrong once that changes.
    is_named_by_index: bool = True
    # Set while a change waits for these IDs. They alone are listed.
    draining_ids: tuple[str, ...] = ()
    # What a container needs in order to share the device, such as the MPS daemon's pipes.
    sharing_edits: ContainerEdits = field(default=ContainerEdits(), hash=False)

    @property
    def is_whole_gpu(self) -> bool:
        return ":" not in self.index

    @property
    def device_ids(self) -> Sequence[str]:
        return self.draining_ids or (self.config.device_ids(self.id) if self.config else ())

    def has_device(self, device_id: str) -> bool:
        if self.draining_ids:
            return device_id in self.draining_ids
        return self.config is not None and self.config.has_device(self.id, device_id)


@dataclass(frozen=True)
class Resource:
    name: str
    inventory: Inventory
    devices: tuple[Device, ...] = ()

    @property
    def total(self) -> int:
        return sum(map(_count, self.devices))

    @property
    def healthy_count(self) -> int:
        return sum(_count(device) for device in self.devices if not device.fault)


def hardware_id_of(device_id: str) -> str:
    return device_id.partition(REPLICA_MARK)[0]


def _count(device: Device) -> int:
    return len(device.draining_ids) or (device.config.replicas if device.config else 0)
