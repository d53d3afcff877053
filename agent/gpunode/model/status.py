"""What every consumer reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpunode.model.allocations import Allocation
from gpunode.model.checks import Checkup
from gpunode.model.hardware import DriverState, Gpu, Inventory
from gpunode.model.health import HistoryEvent, Maintenance
from gpunode.model.injection import Injection
from gpunode.model.metrics import Durations, RefusedClient, SourceState
from gpunode.model.problems import Problem, Severity
from gpunode.model.resources import Resource

PROFILE_LABEL = "nvidia.com/device-plugin.config"


@dataclass(frozen=True)
class Snapshot:
    """All that is known of the hardware. Every consumer reads the same one."""

    inventories: tuple[Inventory, ...] = ()
    simulated: bool = False
    expected_gpus: int = 0
    # What concerns no one vendor.
    problems: tuple[Problem, ...] = ()
    # Why faults may be missing from it.
    ledger_problem: Problem | None = None
    maintenance: Maintenance | None = None
    history: tuple[HistoryEvent, ...] = ()
    # What to advertise. A resource that has no GPU or slice is not shown at all.
    resources: Mapping[str, Resource] = field(default_factory=dict)
    # A resource is being made ready for its first list.
    is_preparing: bool = False
    # By vendor: how containers get its devices.
    injections: Mapping[str, Injection] = field(default_factory=dict)
    profile: str | None = None
    # Where the labels go, if not onto the Node.
    label_file: str | None = None
    # All is worked out, and nothing is told to kubelet, the Node or Prometheus.
    is_shadow: bool = False

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for inventory in self.inventories for gpu in inventory.gpus)

    @property
    def first_vendor(self) -> str | None:
        """Whose GPU a bare index means."""
        present = (each for each in self.inventories if each.gpus or each.host_pci_devices)
        return next((each.vendor for each in present), None)

    @property
    def hardware_problems(self) -> tuple[Problem, ...]:
        found = [problem for each in self.inventories for problem in each.problems]
        found += [verdict.problem for gpu in self.gpus for verdict in gpu.verdicts]
        return tuple(dict.fromkeys([*found, *self.problems]))

    @property
    def labels(self) -> Mapping[str, str]:
        labels = {"gpunode/simulated": "true"} if self.simulated else {}
        for inventory in self.inventories:
            labels.update(inventory.labels)
        return labels

    @property
    def complete(self) -> bool:
        """Every source has answered, if only to say that it has no driver."""
        states = [each.driver.state for each in self.inventories]
        return DriverState.STARTING not in states and not self.is_preparing

    @property
    def is_authoritative(self) -> bool:
        """What is not in this snapshot is not on the host, rather than merely out of sight."""
        settled = (DriverState.READY, DriverState.NO_HARDWARE)
        return all(each.driver.state in settled for each in self.inventories)


@dataclass(frozen=True)
class NodeStatus:
    """How far the Node object reflects the snapshot."""

    is_enabled: bool = True
    name: str | None = None
    # The Node's allocatable count of each resource. None if the last update of the Node failed.
    allocatable: Mapping[str, int] | None = None

    @property
    def labels_published(self) -> bool:
        return self.allocatable is not None


@dataclass(frozen=True)
class ExporterStatus:
    """Where the metrics are served, and how often they have been scraped."""

    address: str | None = None
    uses_tls: bool = False
    scrapes: int = 0


@dataclass(frozen=True)
class CheckupStatus:
    """The state of the doctor's unattended runs."""

    # None if no run has ended yet, or the last one failed.
    result: Checkup | None = None
    # The exporter's count of scrapes when the last run began.
    scrapes_at_start: int = 0


@dataclass(frozen=True)
class AllocateStats:
    """The device plugin's counts and durations of kubelet's calls."""

    # By resource and call.
    durations: Mapping[tuple[str, str], Durations] = field(default_factory=dict)
    # By resource and outcome.
    counts: Mapping[tuple[str, str], int] = field(default_factory=dict)


@dataclass(frozen=True)
class Status:
    """The snapshot, and the state of each of the agent's tasks.

    Each field is a section that one module writes, through StatusStore. In `sources` and
    `problems_by_task`, each key has its own writer.
    """

    snapshot: Snapshot
    # The resources for which kubelet has a ListAndWatch stream open.
    connected_resources: frozenset[str] = frozenset()
    # By vendor: the socket of another device plugin that advertises its GPUs.
    conflicts: Mapping[str, str] = field(default_factory=dict)
    allocate_stats: AllocateStats = AllocateStats()
    # The allocations, of any plugin, whose pods are known by name. None while kubelet is silent.
    allocations: tuple[Allocation, ...] | None = None
    # Why CDI devices would not reach a container. None if they would.
    cdi_obstacle: str | None = "kubelet has not connected yet"
    node: NodeStatus = NodeStatus()
    # The Node's config profile label: empty if it has none, and None until the Node has been read.
    profile_label: str | None = None
    # The public ranges among the Node's `podCIDRs`. None until they are known.
    pod_ranges: tuple[str, ...] | None = None
    exporter: ExporterStatus = ExporterStatus()
    # The clients that the exporter has refused, the most recent first.
    refused_clients: tuple[RefusedClient, ...] = ()
    checkup: CheckupStatus = CheckupStatus()
    sources: Mapping[str, SourceState] = field(default_factory=dict)
    problems_by_task: Mapping[str, tuple[Problem, ...]] = field(default_factory=dict)

    @property
    def is_watched(self) -> bool:
        """Kubelet has all that there is to offer."""
        snapshot = self.snapshot
        return snapshot.complete and self.connected_resources >= snapshot.resources.keys()

    def allocations_by_hardware_id(self) -> dict[str, list[Allocation]]:
        by_unit: dict[str, list[Allocation]] = {}
        for allocation in self.allocations or ():
            by_unit.setdefault(allocation.hardware_id, []).append(allocation)
        return by_unit

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Faults first, and within each severity from the hardware upwards."""
        found = list(self.snapshot.hardware_problems)
        found += [problem for part in self.problems_by_task.values() for problem in part]
        distinct = dict.fromkeys(found)
        return tuple(sorted(distinct, key=lambda problem: -list(Severity).index(problem.severity)))
