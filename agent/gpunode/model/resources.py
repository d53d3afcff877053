"""The devices and resources that gpunode advertises to kubelet.

A *device* is a whole GPU or a partition of one. Its *hardware ID* is the vendor's ID for it, such
as a UUID. A *device ID* is what kubelet sees and allocates: the hardware ID of an unshared device,
or `ID::n` for replica n of a shared one. A *resource* is a name such as `nvidia.com/gpu`, with the
devices that are advertised under it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from gpunode.model.hardware import Inventory
from gpunode.model.injection import ContainerEdits
from gpunode.model.problems import Problem

REPLICA_MARK = "::"
# The most device IDs that one resource may have, since kubelet accepts a list of up to 4 MiB.
MAX_DEVICES = 32_000
# This annotation in an MPS client's Allocate response has the GPU's number of replicas. Kubelet
# checkpoints the response, so the number survives the loss of gpunode's own files.
MPS_REPLICAS_ANNOTATION = "gpunode/mps-replicas"


class Sharing(str, Enum):
    """How several containers share one device."""

    NONE = "none"
    TIME_SLICING = "time-slicing"
    MPS = "mps"


@dataclass(frozen=True)
class ResourceConfig:
    """How a device is advertised and shared. It cannot change while a pod has the device."""

    resource: str
    sharing: Sharing = Sharing.NONE
    replicas: int = 1

    def device_ids(self, hardware_id: str) -> list[str]:
        """Returns the device IDs under which kubelet sees the device with this hardware ID."""
        if self.sharing is Sharing.NONE:
            return [hardware_id]
        return [f"{hardware_id}{REPLICA_MARK}{number}" for number in range(self.replicas)]

    def has_device(self, hardware_id: str, device_id: str) -> bool:
        """Returns whether `device_ids` would include this ID, without building that list."""
        if self.sharing is Sharing.NONE:
            return device_id == hardware_id
        prefix, _, number = device_id.partition(REPLICA_MARK)
        is_number = re.fullmatch("0|[1-9][0-9]{0,8}", number) is not None
        return prefix == hardware_id and is_number and int(number) < self.replicas


@dataclass(frozen=True)
class Device:
    """A whole GPU or a partition, which a container gets either alone or as a replica."""

    # The hardware ID.
    id: str
    # The ID of the GPU that it is on. For a whole GPU, this equals `id`.
    gpu_id: str
    # Such as `0`, or `0:1` for a partition.
    index: str
    # The resource under which the vendor's own device plugin advertises it.
    default_resource: str
    # None if the device is not advertised.
    config: ResourceConfig | None = None
    numa_node: int | None = None
    device_nodes: tuple[str, ...] = ()
    # Why the device is Unhealthy. None if it is Healthy.
    fault: Problem | None = None
    # These three are its pool's `placement: pack`, `one_per_container` and `withdraw_all`.
    is_packed: bool = False
    is_one_per_container: bool = False
    withdraws_all: bool = False
    # Whether an Allocate response may name it by its index, and be wrong once that changes.
    is_named_by_index: bool = True
    # The device IDs that pods have while a change waits for them. No others are advertised.
    leaving_ids: tuple[str, ...] = ()
    # What a container needs in order to share the device, such as the MPS daemon's pipes.
    sharing_edits: ContainerEdits = field(default=ContainerEdits(), hash=False)

    @property
    def is_whole_gpu(self) -> bool:
        return ":" not in self.index

    @property
    def device_ids(self) -> Sequence[str]:
        """The device IDs that are advertised for this device."""
        return self.leaving_ids or (self.config.device_ids(self.id) if self.config else ())

    def has_device(self, device_id: str) -> bool:
        """Returns whether `device_ids` includes this ID."""
        if self.leaving_ids:
            return device_id in self.leaving_ids
        return self.config is not None and self.config.has_device(self.id, device_id)


@dataclass(frozen=True)
class Resource:
    """An extended resource of Kubernetes, with the devices that are advertised under its name."""

    name: str
    inventory: Inventory
    devices: tuple[Device, ...] = ()
    # The device IDs that are listed as Healthy despite a fault, until kubelet has admitted their
    # running pods again.
    readmission_ids: frozenset[str] = frozenset()

    @property
    def total(self) -> int:
        """The number of device IDs, which counts every replica."""
        return sum(map(_id_count, self.devices))

    @property
    def healthy_count(self) -> int:
        return sum(_id_count(device) for device in self.devices if not device.fault)


def hardware_id_of(device_id: str) -> str:
    """Returns the device ID without its replica number."""
    return device_id.partition(REPLICA_MARK)[0]


def _id_count(device: Device) -> int:
    return len(device.leaving_ids) or (device.config.replicas if device.config else 0)
