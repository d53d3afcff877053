"""What every consumer reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpunode.model.allocations import Allocation
from gpunode.model.checks import Checkup
from gpunode.model.hardware import DriverState, Gpu, Inventory
from gpunode.model.health import Happening, Maintenance
from gpunode.model.metrics import Durations, RefusedClient, SourceState
from gpunode.model.offers import Resource
from gpunode.model.problems import Problem, Severity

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
    doubt: Problem | None = None
    maintenance: Maintenance | None = None
    history: tuple[Happening, ...] = ()
    # What to advertise. A resource that has no GPU or slice is not shown at all.
    resources: Mapping[str, Resource] = field(default_factory=dict)
    # A resource is being made ready for its first list.
    is_preparing: bool = False
    # Rises when kubelet should get its lists again, which makes it write its checkpoint.
    resends: int = 0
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
    def conclusive(self) -> bool:
        """What is not in this snapshot is not on the host, rather than merely out of sight."""
        settled = (DriverState.READY, DriverState.NO_HARDWARE)
        return all(each.driver.state in settled for each in self.inventories)


@dataclass(frozen=True)
class Status:
    """The snapshot, and how far each consumer has come with it."""

    snapshot: Snapshot
    connected_resources: frozenset[str] = frozenset()
    # By vendor: the socket of another plugin that serves its GPUs.
    rivals: Mapping[str, str] = field(default_factory=dict)
    node_enabled: bool = True
    node_name: str | None = None
    labels_published: bool = False
    # Empty if the Node has none. None until the Node has been seen.
    profile_label: str | None = None
    node_allocatable: Mapping[str, int] | None = None
    # Those of the Node's `podCIDRs` that are public. None until they are known.
    pod_ranges: tuple[str, ...] | None = None
    # Why CDI devices would not reach a container. None if they would.
    cdi_obstacle: str | None = "kubelet has not connected yet"
    metrics_address: str | None = None
    metrics_use_tls: bool = False
    # The most recent first.
    refused_clients: tuple[RefusedClient, ...] = ()
    # Someone has scraped since the last checkup began.
    is_scraped: bool = False
    checkup: Checkup | None = None
    sources: Mapping[str, SourceState] = field(default_factory=dict)
    # Those of any plugin whose pods are known by name. None while kubelet is silent.
    allocations: tuple[Allocation, ...] | None = None
    # By resource and call.
    admission_times: Mapping[tuple[str, str], Durations] = field(default_factory=dict)
    # By resource and outcome.
    allocate_counts: Mapping[tuple[str, str], int] = field(default_factory=dict)
    problems_by_part: Mapping[str, tuple[Problem, ...]] = field(default_factory=dict)

    @property
    def is_watched(self) -> bool:
        """Kubelet has all that there is to offer."""
        snapshot = self.snapshot
        return snapshot.complete and self.connected_resources >= snapshot.resources.keys()

    def allocations_by_unit(self) -> dict[str, list[Allocation]]:
        by_unit: dict[str, list[Allocation]] = {}
        for allocation in self.allocations or ():
            by_unit.setdefault(allocation.unit_id, []).append(allocation)
        return by_unit

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Faults first, and within each severity from the hardware upwards."""
        found = list(self.snapshot.hardware_problems)
        found += [problem for part in self.problems_by_part.values() for problem in part]
        distinct = dict.fromkeys(found)
        return tuple(sorted(distinct, key=lambda problem: -list(Severity).index(problem.severity)))
