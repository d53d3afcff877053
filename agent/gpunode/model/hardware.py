"""GPUs and drivers as a source observes them. Health adds the verdicts to the same values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from gpunode.model.health import Verdict
from gpunode.model.problems import Problem


@dataclass(frozen=True)
class PciDevice:
    """A GPU as the PCI bus shows it, with or without a driver."""

    address: str
    vendor_id: int
    device_id: int | None
    class_code: int
    numa_node: int | None = None
    driver: str | None = None
    sriov_capable: bool = False
    # The addresses of the PCIe ports and switches between the device and the CPU.
    bridges: tuple[str, ...] = ()
    # The driver is not expected to list it, because it is the console's card or is excluded.
    is_ignored: bool = False

    @property
    def is_passed_through(self) -> bool:
        """Whether it is set aside for a virtual machine, which is deliberate and not a fault."""
        return self.driver in ("vfio-pci", "pci-stub")

    @property
    def is_expected(self) -> bool:
        """Whether this host's driver should list it."""
        return not self.is_passed_through and not self.is_ignored


@dataclass(frozen=True)
class Readings:
    """The measurements that every vendor has. None means that the GPU does not report one."""

    temperature_celsius: float | None = None
    power_watts: float | None = None
    utilization_percent: float | None = None
    memory_used_bytes: int | None = None


@dataclass(frozen=True)
class LinkReading:
    """A PCIe link's width or speed, or a count of links. It should not fall below its best."""

    value: int
    # The link may be saving power, so a low value does not show a fault.
    may_be_idle: bool = False
    # The value that the hardware is built for, if known. It applies even if it was never reached.
    expected: int | None = None
    # The link is turned off on purpose, so no value is a fault.
    is_off: bool = False


@dataclass(frozen=True)
class Partition:
    """A part of a GPU that a pod can have to itself: a MIG device or an AMD compute partition."""

    id: str
    index: int
    # Partitions with the same instance number share their faults.
    instance: int
    profile: str
    # The device nodes that are specific to this partition. This is empty until all of them exist.
    device_nodes: tuple[str, ...] = ()
    traits: dict[str, str] = field(default_factory=dict)
    # The values that the profile's name is derived from could not be read.
    is_profile_guessed: bool = False


@dataclass(frozen=True)
class GpuTopology:
    """A GPU's partitions, links and fixed properties.

    The ledger stores this, so that a GPU is advertised and labelled the same while it cannot be
    read. The fields, and those of Partition, are therefore part of the ledger's format.
    """

    is_partitioned: bool = False
    # The GPU's partitions.
    slices: tuple[Partition, ...] = ()
    # The number of direct links to each other GPU, by its PCI address.
    peers: dict[str, int] = field(default_factory=dict)
    # Properties that only the vendor's own code interprets.
    traits: dict[str, str] = field(default_factory=dict)

    def partitions_of(self, instance: int | None) -> list[Partition]:
        """Returns the partitions of one instance."""
        return [partition for partition in self.slices if partition.instance == instance]


@dataclass(frozen=True)
class Gpu:
    """One physical GPU."""

    id: str
    index: int
    pci_address: str | None = None
    product: str | None = None
    serial: str | None = None
    memory_bytes: int | None = None
    numa_node: int | None = None
    device_nodes: tuple[str, ...] = ()
    topology: GpuTopology = GpuTopology()
    # `product` comes from a table of models, because the GPU's own name could not be read.
    is_product_guessed: bool = False
    # The traits that could not be read. They change only with the partitions, so the last known
    # values still apply.
    unread_traits: tuple[str, ...] = ()
    readings: Readings = Readings()
    # Every measurement of the GPU and of each instance, under names that are the vendor's own.
    meters: Mapping[str, float] = field(default_factory=dict)
    instance_meters: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    details: Mapping[str, str] = field(default_factory=dict)
    # The health readings, by rule code: what is wrong, or None if the reading is clean. A reading
    # that could not be taken is left out.
    probes: Mapping[str, str | None] = field(default_factory=dict)
    links: Mapping[str, LinkReading] = field(default_factory=dict)
    # A source sets this to why it cannot watch or advertise the GPU. In a snapshot, it is the most
    # severe verdict that withdraws the GPU.
    fault: Problem | None = None
    # The most severe verdict comes first.
    verdicts: tuple[Verdict, ...] = ()
    event_counts: Mapping[str, int] = field(default_factory=dict)

    @property
    def healthy(self) -> bool:
        return self.fault is None

    def fault_of(self, instance: int) -> Problem | None:
        """Returns the fault that withdraws an instance: any that is not confined to another.

        A fault in an instance that does not exist could be in the memory of any that does.
        """
        known = {partition.instance for partition in self.topology.slices}
        applicable = (
            verdict
            for verdict in self.verdicts
            if verdict.instance in (None, instance) or (known and verdict.instance not in known)
        )
        return next((verdict.problem for verdict in applicable if verdict.withdraws), None)


@dataclass(frozen=True)
class GpuProcess:
    """One process on one GPU."""

    pid: int
    gpu_id: str
    instance: int | None = None
    memory_bytes: int | None = None
    # The process has a context on the GPU. Otherwise it only has a device node open.
    has_context: bool = False
    # The process is one of the vendor's daemons, or gpunode's own worker.
    is_service: bool = False


class DriverState(str, Enum):
    """Whether a vendor's source can use its driver."""

    STARTING = "starting"
    NO_HARDWARE = "no-hardware"
    WAITING = "waiting"
    READY = "ready"
    FAILED = "failed"
    PAUSED = "paused"


@dataclass(frozen=True)
class Driver:
    """The state and versions of a vendor's driver."""

    state: DriverState
    version: str | None = None
    compute_api_version: str | None = None


@dataclass(frozen=True)
class Inventory:
    """One vendor's driver and GPUs, as of one poll."""

    vendor: str
    # The vendor's default resource name, such as nvidia.com/gpu.
    resource: str
    driver: Driver = Driver(DriverState.STARTING)
    pci_devices: tuple[PciDevice, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    # The device nodes that a container needs whichever GPU it has.
    shared_device_nodes: tuple[str, ...] = ()
    # Properties of the host that only the vendor's own code interprets.
    traits: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()

    @property
    def domain(self) -> str:
        """The prefix of the vendor's resource names, such as nvidia.com."""
        return self.resource.partition("/")[0]

    @property
    def host_pci_devices(self) -> list[PciDevice]:
        """The PCI devices that this host's driver should list."""
        return [device for device in self.pci_devices if device.is_expected]

    @property
    def healthy_count(self) -> int:
        return sum(gpu.healthy for gpu in self.gpus)
