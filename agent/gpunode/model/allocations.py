"""Allocations: which devices are allocated to which pods, and how certain that is."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum

from gpunode.model.injection import ContainerEdits
from gpunode.model.resources import hardware_id_of


class AllocationState(str, Enum):
    """Whether the running kubelet knows of an allocation."""

    # The checkpoint has the allocation, but the running kubelet has not been seen to admit the pod.
    # The pod may be about to return after a reboot, or may have ended.
    UNCONFIRMED = "unconfirmed"
    ADMITTED = "admitted"
    # The pod still runs, but kubelet restarted without its checkpoint and thinks the device free.
    LOST = "lost"


@dataclass(frozen=True)
class Allocation:
    """One device that is allocated to one container. Unknown facts about the pod are empty."""

    resource: str
    # There are several only if the container has several replicas of the same device.
    device_ids: tuple[str, ...]
    # As namespace/name.
    pod: str = ""
    container: str = ""
    pod_uid: str = ""
    # The Allocate response, which kubelet reuses whenever it starts the container.
    response: ContainerEdits | None = field(default=None, hash=False)
    state: AllocationState = AllocationState.ADMITTED
    # Whether kubelet's checkpoint has the allocation.
    is_checkpointed: bool = False
    # Whether the pod-resources API has listed it since kubelet started. That API never lists an
    # init container.
    is_listed: bool = False

    @property
    def hardware_id(self) -> str:
        return hardware_id_of(self.device_ids[0])

    @property
    def is_shared(self) -> bool:
        return self.device_ids[0] != self.hardware_id

    @property
    def owner(self) -> str:
        """The pod's name for a message, or a description of the pod if its name is unknown."""
        return self.pod or (
            f"pod {self.pod_uid}" if self.pod_uid else "a pod that is being admitted"
        )

    def hardware_ids_among(self, hardware_ids: Collection[str]) -> list[str]:
        """Returns those of the hardware IDs that this allocation gives the pod.

        Some device plugins use device IDs of their own, such as a UUID with a suffix, and may name
        a different GPU in the Allocate response.
        """
        if self.hardware_id in hardware_ids:
            return [self.hardware_id]
        texts = (*self.response.env.values(), *self.response.cdi_devices) if self.response else ()
        words = dict.fromkeys(word for text in texts for word in re.split("[,=]", text))
        named = [word for word in words if word in hardware_ids]
        return named or [
            prefix for prefix in hardware_ids if self.hardware_id.startswith(f"{prefix}-")
        ]


def group_by_hardware_id(device_ids: Iterable[str]) -> list[tuple[str, ...]]:
    """Groups one container's device IDs by device. Each group is sorted by replica number."""
    groups: dict[str, list[str]] = {}
    for device_id in sorted(sorted(set(device_ids)), key=len):
        groups.setdefault(hardware_id_of(device_id), []).append(device_id)
    return [tuple(group) for _, group in sorted(groups.items())]


class Certainty(int, Enum):
    """How far a list of allocations can be relied on, from least to most."""

    # Kubelet runs but does not report its allocations, and another plugin may have admitted pods.
    UNKNOWN = 0
    # Kubelet does not report them, but any missing pod got its devices as we last advertised them.
    OUTDATED = 1
    COMPLETE = 2


@dataclass(frozen=True)
class AllocationView:
    """All allocations on the node, of any plugin and for any kind of device."""

    allocations: tuple[Allocation, ...] = ()
    certainty: Certainty = Certainty.COMPLETE
