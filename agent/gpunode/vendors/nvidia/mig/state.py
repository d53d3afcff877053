"""How GPUs are divided, and how they should be."""

from collections import Counter
from dataclasses import dataclass, field

from gpunode.vendors.nvidia.nvml.report import is_cut_off_by_mig


@dataclass(frozen=True)
class Shape:
    """A kind of GPU instance that a GPU offers. Its place is counted in memory slices."""

    name: str
    id: int
    limit: int
    size: int
    starts: tuple[int, ...]


@dataclass(frozen=True)
class Instance:
    shape: str
    start: int
    # How many slices each of its compute instances has.
    computes: tuple[int, ...]


@dataclass(frozen=True)
class Target:
    """These fields are stored: see docs/mig.md."""

    is_enabled: bool
    devices: dict[str, int] = field(default_factory=dict)
    # Once it is in force. The same places give the same UUIDs, which pods' replays need.
    instances: tuple[Instance, ...] | None = None

    def __str__(self) -> str:
        parts = [f"{count} x {name}" for name, count in sorted(self.devices.items())]
        return ", ".join(parts) or ("MIG on, with no slices" if self.is_enabled else "MIG off")


@dataclass(frozen=True)
class MigGpu:
    index: int
    uuid: str = ""
    address: str = ""
    pci_id: int = 0
    subsystem_id: int = 0
    # None: it has no MIG.
    is_enabled: bool | None = None
    # A change of mode waits for a reset.
    is_pending: bool = False
    # Some drivers name none until MIG is on.
    shapes: tuple[Shape, ...] = ()
    instances: tuple[Instance, ...] = ()
    slice_ids: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    failure: str | None = None
    fabric_state: int | None = None
    fabric_status: int | None = None

    @property
    def is_cut_off(self) -> bool:
        """Whether its instances keep it out of the fabric, which it cannot join until they go."""
        return is_cut_off_by_mig(self.fabric_state, bool(self.instances))

    @property
    def current(self) -> Target:
        names = (device_name(each.shape, n) for each in self.instances for n in each.computes)
        return Target(bool(self.is_enabled), dict(Counter(names)), self.instances)

    def meets(self, target: Target) -> bool:
        current = self.current
        is_tidy = not self.is_pending and all(each.computes for each in self.instances)
        is_same = (current.is_enabled, current.devices) == (target.is_enabled, target.devices)
        return is_tidy and is_same and not self.is_cut_off


@dataclass(frozen=True)
class Step:
    """What the worker is to do to one GPU."""

    uuid: str
    is_enabled: bool
    # These replace the instances that it has.
    instances: tuple[Instance, ...] = ()


def slices_of(shape: str) -> int:
    return int(shape.partition("g")[0])


def device_name(shape: str, compute_slices: int) -> str:
    return shape if compute_slices == slices_of(shape) else f"{compute_slices}c.{shape}"
