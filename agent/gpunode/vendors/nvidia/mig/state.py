"""Values that describe how a GPU is partitioned with MIG, and how it should be.

A GPU is partitioned into GPU instances, and each of those into compute instances. A compute
instance in its GPU instance is a MIG device, which is what a pod is given.
"""

from collections import Counter
from dataclasses import dataclass, field

from gpunode.vendors.nvidia.nvml.report import is_fabric_blocked_by_mig


@dataclass(frozen=True)
class GpuInstanceProfile:
    """A GPU instance profile that a GPU supports, such as 3g.20gb."""

    name: str
    # NVML's id of the profile.
    id: int
    # How many GPU instances of this profile the GPU can have.
    limit: int
    # The size of a placement, and the start of each possible placement, in memory slices.
    size: int
    starts: tuple[int, ...]


@dataclass(frozen=True)
class GpuInstance:
    """A GPU instance and its compute instances. The field names are keys of mig.json."""

    # The name of its GPU instance profile.
    shape: str
    # The start of its placement, in memory slices.
    start: int
    # The size of each of its compute instances, in compute slices.
    computes: tuple[int, ...]


@dataclass(frozen=True)
class GpuLayout:
    """The MIG mode and the MIG devices that one GPU has, or should have.

    The field names are keys of mig.json: see docs/internals/file-formats.md.
    """

    is_enabled: bool
    # The number of MIG devices of each MIG profile.
    devices: dict[str, int] = field(default_factory=dict)
    # None until the GPU instances exist. The same placements give the same UUIDs after a reboot,
    # which the Allocate responses in kubelet's checkpoint rely on.
    instances: tuple[GpuInstance, ...] | None = None

    def __str__(self) -> str:
        counts = [f"{count} x {name}" for name, count in sorted(self.devices.items())]
        return ", ".join(counts) or ("MIG on with no MIG devices" if self.is_enabled else "MIG off")


@dataclass(frozen=True)
class MigGpu:
    """One GPU's MIG state, as the NVML worker reads it."""

    index: int
    uuid: str = ""
    address: str = ""
    pci_id: int = 0
    subsystem_id: int = 0
    # Whether MIG mode is on. None if the GPU does not support MIG.
    is_enabled: bool | None = None
    # Whether a change of MIG mode is waiting for a reset of the GPU.
    is_pending: bool = False
    # The supported GPU instance profiles. Some drivers list none until MIG mode is on.
    profiles: tuple[GpuInstanceProfile, ...] = ()
    instances: tuple[GpuInstance, ...] = ()
    # The UUIDs of its MIG devices.
    mig_device_uuids: tuple[str, ...] = ()
    # The processes that are using the GPU.
    pids: tuple[int, ...] = ()
    # NVML's error if the GPU could not be read. Only the index is known in that case.
    failure: str | None = None
    fabric_state: int | None = None
    fabric_status: int | None = None

    @property
    def is_cut_off(self) -> bool:
        """Whether the GPU cannot join the NVSwitch fabric until its GPU instances are destroyed."""
        return is_fabric_blocked_by_mig(self.fabric_state, bool(self.instances))

    @property
    def current(self) -> GpuLayout:
        """The layout that the GPU has now."""
        profiles = (
            _mig_profile(instance.shape, size)
            for instance in self.instances
            for size in instance.computes
        )
        return GpuLayout(bool(self.is_enabled), dict(Counter(profiles)), self.instances)

    def matches(self, target: GpuLayout) -> bool:
        """Returns whether the GPU has the target's MIG devices, in any placement, ready for use."""
        current = self.current
        is_same = (current.is_enabled, current.devices) == (target.is_enabled, target.devices)
        has_empty_instance = any(not instance.computes for instance in self.instances)
        return is_same and not (self.is_pending or has_empty_instance or self.is_cut_off)


@dataclass(frozen=True)
class MigChange:
    """The MIG mode and the GPU instances that the NVML worker is to give one GPU."""

    uuid: str
    is_enabled: bool
    # These replace all GPU instances that the GPU has.
    instances: tuple[GpuInstance, ...] = ()


def compute_slices(profile: str) -> int:
    """Returns the compute slices of a GPU instance profile, such as 3 for 3g.20gb."""
    return int(profile.partition("g")[0])


def _mig_profile(gpu_instance_profile: str, size: int) -> str:
    """Returns a compute instance's MIG profile: 1c.3g.20gb, or 3g.20gb if it is the whole."""
    is_whole = size == compute_slices(gpu_instance_profile)
    return gpu_instance_profile if is_whole else f"{size}c.{gpu_instance_profile}"
