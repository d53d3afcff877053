"""The frozen values that flow from the hardware to kubelet, the Node, metrics and the CLI."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum


class Severity(str, Enum):
    NOTE = "note"
    WARNING = "warning"
    UNCHECKED = "unchecked"
    FAULT = "fault"


@dataclass(frozen=True)
class Problem:
    """Something missing or broken: a stable id, what was seen and what to do about it."""

    id: str
    severity: Severity
    seen: str
    fix: str


class Link(str, Enum):
    """The chain from a card to a pod, in order, and whether it will hold over a reboot."""

    PCI = "pci"
    MODULE = "module"
    LIBRARY = "library"
    DEVICES = "devices"
    FABRIC = "fabric"
    LIMITS = "limits"
    RUNTIME = "runtime"
    AGENT = "agent"
    KUBELET = "kubelet"
    NODE = "node"
    REBOOT = "reboot"


@dataclass(frozen=True)
class Finding:
    """What the doctor saw at one link, why it matters, and the command that fixes it."""

    id: str
    link: Link
    severity: Severity
    seen: str
    why: str
    fix: str


@dataclass(frozen=True)
class Fact:
    """What a link looks like, broken or not. Alike hosts have equal facts."""

    link: Link
    text: str


@dataclass(frozen=True)
class Check:
    """One look at the host. Checks run side by side, so one that hangs costs only its own news."""

    link: Link
    subject: str
    run: Callable[[], Iterable[Fact | Finding]]


@dataclass(frozen=True)
class Inquiry:
    """What the operator expects of the host, and how long a slow answer is waited for."""

    patience: float
    expected_gpus: int = 1
    minimum_driver_version: str | None = None
    # A simulated driver has no files on disk to look at.
    simulated: bool = False


@dataclass(frozen=True)
class PciDevice:
    address: str
    vendor_id: int
    device_id: int | None
    class_code: int
    numa_node: int | None = None
    driver: str | None = None
    sriov_capable: bool = False


@dataclass(frozen=True)
class Readings:
    """What every vendor measures. None means that this GPU or driver does not say."""

    temperature_celsius: float | None = None
    power_watts: float | None = None
    utilization_percent: float | None = None
    memory_used_bytes: int | None = None


@dataclass(frozen=True)
class Sample:
    """One gauge, under the name and labels that its vendor's own exporter gives it."""

    name: str
    help: str
    labels: Mapping[str, str]
    value: float


@dataclass(frozen=True)
class Gpu:
    id: str
    index: int
    pci_address: str | None = None
    product: str | None = None
    serial: str | None = None
    memory_bytes: int | None = None
    numa_node: int | None = None
    device_nodes: tuple[str, ...] = ()
    readings: Readings = Readings()
    samples: tuple[Sample, ...] = ()
    fault: Problem | None = None

    @property
    def healthy(self) -> bool:
        return self.fault is None


class DriverState(str, Enum):
    STARTING = "starting"
    NO_HARDWARE = "no-hardware"
    WAITING = "waiting"
    READY = "ready"
    FAILED = "failed"


@dataclass(frozen=True)
class Driver:
    state: DriverState
    version: str | None = None
    compute_api_version: str | None = None


@dataclass(frozen=True)
class Inventory:
    """One vendor's GPUs, and what a container needs to use them."""

    vendor: str
    resource: str
    driver: Driver = Driver(DriverState.STARTING)
    pci_devices: tuple[PciDevice, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    shared_device_nodes: tuple[str, ...] = ()
    visible_devices_variable: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()

    @property
    def healthy_count(self) -> int:
        return sum(gpu.healthy for gpu in self.gpus)


@dataclass(frozen=True)
class Snapshot:
    """All that is known of the hardware. Every consumer reads the same one."""

    inventories: tuple[Inventory, ...] = ()
    simulated: bool = False

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for inventory in self.inventories for gpu in inventory.gpus)

    @property
    def resources(self) -> Mapping[str, Inventory]:
        """What to advertise. A host without a vendor's GPUs does not show its resource at all."""
        return {inventory.resource: inventory for inventory in self.inventories if inventory.gpus}

    @property
    def labels(self) -> Mapping[str, str]:
        labels = {"gpunode/simulated": "true"} if self.simulated else {}
        for inventory in self.inventories:
            labels.update(inventory.labels)
        return labels

    @property
    def complete(self) -> bool:
        """Every source has answered, if only to say that it has no driver."""
        return all(each.driver.state is not DriverState.STARTING for each in self.inventories)

    @property
    def conclusive(self) -> bool:
        """What is not in this snapshot is not on the host, rather than merely out of sight."""
        settled = (DriverState.READY, DriverState.NO_HARDWARE)
        return all(each.driver.state in settled for each in self.inventories)


@dataclass(frozen=True)
class Status:
    """The snapshot, and how far each consumer has come with it."""

    snapshot: Snapshot
    connected_resources: frozenset[str] = frozenset()
    node_enabled: bool = True
    node_name: str | None = None
    labels_published: bool = False
    node_allocatable: Mapping[str, int] | None = None
    metrics_address: str | None = None
    problems_by_part: Mapping[str, tuple[Problem, ...]] = field(default_factory=dict)

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Faults first, and within each severity from the hardware upwards."""
        found = [problem for each in self.snapshot.inventories for problem in each.problems]
        found += [gpu.fault for gpu in self.snapshot.gpus if gpu.fault]
        found += [problem for part in self.problems_by_part.values() for problem in part]
        distinct = dict.fromkeys(found)
        return tuple(sorted(distinct, key=lambda problem: problem.severity is not Severity.FAULT))
