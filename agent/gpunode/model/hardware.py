"""GPUs, as a source sees them and as they are judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from gpunode.model.health import Verdict
from gpunode.model.problems import Problem


@dataclass(frozen=True)
class PciDevice:
    address: str
    vendor_id: int
    device_id: int | None
    class_code: int
    numa_node: int | None = None
    driver: str | None = None
    sriov_capable: bool = False
    # The ports and switches between it and the CPU.
    bridges: tuple[str, ...] = ()
    # The driver does not list it, and nobody expects it to: it is the console's, or is excluded.
    is_ignored: bool = False

    @property
    def is_passed_through(self) -> bool:
        """Set aside for a virtual machine, which is deliberate and no fault."""
        return self.driver in ("vfio-pci", "pci-stub")

    @property
    def is_expected(self) -> bool:
        """Whether this host's driver should list it."""
        return not self.is_passed_through and not self.is_ignored


@dataclass(frozen=True)
class Readings:
    """What every vendor measures. None means that this GPU or driver does not say."""

    temperature_celsius: float | None = None
    power_watts: float | None = None
    utilization_percent: float | None = None
    memory_used_bytes: int | None = None


@dataclass(frozen=True)
class LinkReading:
    """A width, speed or count that should never fall below this slot's best."""

    value: int
    # It may be saving power, so only a full value says anything.
    may_rest: bool = False
    # What the hardware is built for, if that is known. It counts even if it was never reached.
    expected: int | None = None
    # The link is turned off on purpose, so no value is a fault.
    is_off: bool = False


@dataclass(frozen=True)
class Partition:
    """A partition of a GPU that a pod can have to itself."""

    id: str
    index: int
    # Slices of one instance share their faults.
    instance: int
    profile: str
    # Those that set it apart from its GPU's other slices. Empty while they are not all there.
    device_nodes: tuple[str, ...] = ()
    traits: dict[str, str] = field(default_factory=dict)
    # What the profile's name is made from could not be read.
    is_profile_guessed: bool = False


@dataclass(frozen=True)
class GpuTopology:
    """What is remembered of a GPU, so that it is offered and labelled alike while it is away."""

    is_partitioned: bool = False
    slices: tuple[Partition, ...] = ()
    # By PCI address: how many direct links lead there.
    peers: dict[str, int] = field(default_factory=dict)
    # Only its vendor's code reads these.
    traits: dict[str, str] = field(default_factory=dict)

    def slices_of(self, instance: int | None) -> list[Partition]:
        return [each for each in self.slices if each.instance == instance]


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
    topology: GpuTopology = GpuTopology()
    # The product is a table's name for the model, since the GPU's own could not be read.
    is_product_guessed: bool = False
    # The names of the traits that could not be read, and that do not change without the slices.
    unread_traits: tuple[str, ...] = ()
    readings: Readings = Readings()
    # All that was read of it and of each instance, under names that only its vendor's code knows.
    meters: Mapping[str, float] = field(default_factory=dict)
    instance_meters: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    details: Mapping[str, str] = field(default_factory=dict)
    # By a rule's code: what is wrong, or None for a clean reading. One not taken is left out.
    probes: Mapping[str, str | None] = field(default_factory=dict)
    links: Mapping[str, LinkReading] = field(default_factory=dict)
    # From a source, why it cannot watch or serve the GPU. Once judged, the gravest verdict.
    fault: Problem | None = None
    verdicts: tuple[Verdict, ...] = ()
    event_counts: Mapping[str, int] = field(default_factory=dict)

    @property
    def healthy(self) -> bool:
        return self.fault is None

    def fault_of(self, instance: int) -> Problem | None:
        """Returns what withdraws one partition: any fault that is not confined to another.

        A fault in an instance that does not exist could be in the memory of any that does.
        """
        known = {each.instance for each in self.topology.slices}
        reaching = (
            each
            for each in self.verdicts
            if each.instance in (None, instance) or (known and each.instance not in known)
        )
        return next((each.problem for each in reaching if each.withdraws), None)


@dataclass(frozen=True)
class GpuProcess:
    """One process on one GPU."""

    pid: int
    gpu_id: str
    instance: int | None = None
    memory_bytes: int | None = None
    # The driver has set it up for work. Otherwise it only holds a device node open.
    has_context: bool = False
    # It is one of the vendor's daemons, or our own worker.
    is_service: bool = False


class DriverState(str, Enum):
    STARTING = "starting"
    NO_HARDWARE = "no-hardware"
    WAITING = "waiting"
    READY = "ready"
    FAILED = "failed"
    PAUSED = "paused"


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
    # Of the host. Only the vendor's code reads these.
    traits: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()

    @property
    def domain(self) -> str:
        return self.resource.partition("/")[0]

    @property
    def host_pci_devices(self) -> list[PciDevice]:
        return [each for each in self.pci_devices if each.is_expected]

    @property
    def healthy_count(self) -> int:
        return sum(gpu.healthy for gpu in self.gpus)
