"""The snapshot that every consumer reads, and the status, which adds the state of each task."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpunode.model.allocations import Allocation
from gpunode.model.checks import Checkup
from gpunode.model.hardware import DriverState, Gpu, Inventory
from gpunode.model.health import HistoryEvent, PauseState
from gpunode.model.injection import Injection
from gpunode.model.metrics import Durations, RefusedClient, SourceState
from gpunode.model.problems import Problem, Severity
from gpunode.model.resources import Resource

PROFILE_LABEL = "nvidia.com/device-plugin.config"
HOLD_OUTCOMES = ("released", "timed_out", "interrupted", "failed")


@dataclass(frozen=True)
class Snapshot:
    """The GPUs, their health, and what to advertise. Every consumer reads the same snapshot."""

    inventories: tuple[Inventory, ...] = ()
    simulated: bool = False
    expected_gpus: int = 0
    # The problems that belong to no single vendor.
    problems: tuple[Problem, ...] = ()
    # Set while the ledger cannot be trusted, so that faults may be missing from the snapshot.
    ledger_problem: Problem | None = None
    maintenance: PauseState | None = None
    history: tuple[HistoryEvent, ...] = ()
    # What to advertise, by name. A resource that has no device is left out.
    resources: Mapping[str, Resource] = field(default_factory=dict)
    # Whether a resource is left out for now, because its MPS daemons have not been checked yet.
    is_preparing: bool = False
    # By vendor: how containers get its devices.
    injections: Mapping[str, Injection] = field(default_factory=dict)
    # The name of the active config profile.
    profile: str | None = None
    # The file to which the labels are written. None if they go onto the Node.
    label_file: str | None = None
    # In shadow mode everything is computed, and nothing reaches kubelet, the Node or Prometheus.
    is_shadow: bool = False

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for inventory in self.inventories for gpu in inventory.gpus)

    @property
    def first_vendor(self) -> str | None:
        """The vendor that a bare GPU index refers to: the first that has hardware on this host."""
        present = (
            inventory
            for inventory in self.inventories
            if inventory.gpus or inventory.host_pci_devices
        )
        return next((inventory.vendor for inventory in present), None)

    @property
    def hardware_problems(self) -> tuple[Problem, ...]:
        """The problems of the drivers and GPUs, followed by the snapshot's own."""
        found = [problem for inventory in self.inventories for problem in inventory.problems]
        found += [verdict.problem for gpu in self.gpus for verdict in gpu.verdicts]
        return tuple(dict.fromkeys([*found, *self.problems]))

    @property
    def labels(self) -> Mapping[str, str]:
        labels = {"gpunode/simulated": "true"} if self.simulated else {}
        for inventory in self.inventories:
            labels.update(inventory.labels)
        return labels

    @property
    def is_complete(self) -> bool:
        """Whether each source has reported, even that it has no driver, and no resource waits."""
        states = [inventory.driver.state for inventory in self.inventories]
        return DriverState.STARTING not in states and not self.is_preparing

    @property
    def is_authoritative(self) -> bool:
        """Whether every driver can be read, so that a GPU which is not listed is really absent."""
        settled = (DriverState.READY, DriverState.NO_HARDWARE)
        return all(inventory.driver.state in settled for inventory in self.inventories)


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
class HoldStatus:
    """The state of the admission hold, which makes a starting kubelet wait for the device lists."""

    # Whether the agent has yet to take the leases, or to find that it needs none.
    is_starting: bool = False
    # The file at which kubelet would be held. None if it would not be held.
    file: str | None = None
    # Why there is no such file, or why it is not kubelet's resolvConf.
    reason: str | None = "the agent is starting"
    # Whether the lease holder is running, as it is while a GPU is allocated.
    has_holder: bool = False
    # Whether the leases are wanted now, because kubelet is stopped or starting.
    is_active: bool = False
    is_holding: bool = False
    # The holds that have ended since the agent started, by outcome.
    counts: Mapping[str, int] = field(default_factory=dict)
    last_seconds: float | None = None
    last_outcome: str | None = None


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
    hold: HoldStatus = HoldStatus()
    # The allocations, of any plugin, whose pods are known by name. None if kubelet does not answer.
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
    def is_connected(self) -> bool:
        """Whether the snapshot is complete and kubelet is watching every resource in it."""
        snapshot = self.snapshot
        return snapshot.is_complete and self.connected_resources >= snapshot.resources.keys()

    @property
    def served_resources(self) -> dict[str, Resource]:
        """The resources that neither shadow mode nor a conflicting plugin keeps unregistered."""
        return {
            name: resource
            for name, resource in self.snapshot.resources.items()
            if not self.is_on_standby(name)
        }

    def is_on_standby(self, name: str) -> bool:
        """Returns whether shadow mode or a conflicting plugin keeps a resource unregistered."""
        resource = self.snapshot.resources.get(name)
        return self.snapshot.is_shadow or bool(
            resource and resource.inventory.vendor in self.conflicts
        )

    def allocations_by_hardware_id(self) -> dict[str, list[Allocation]]:
        by_hardware_id: dict[str, list[Allocation]] = {}
        for allocation in self.allocations or ():
            by_hardware_id.setdefault(allocation.hardware_id, []).append(allocation)
        return by_hardware_id

    @property
    def problems(self) -> tuple[Problem, ...]:
        """All problems. Faults come first, and within a severity the hardware's come first."""
        found = list(self.snapshot.hardware_problems)
        found += [problem for of_task in self.problems_by_task.values() for problem in of_task]
        distinct = dict.fromkeys(found)
        return tuple(sorted(distinct, key=lambda problem: -list(Severity).index(problem.severity)))
