"""The interfaces that a GPU vendor implements, and the values that are passed to them."""

from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gpunode.config.metrics import MetricsConfig
from gpunode.config.profile import ConfigProfile, InjectionConfig
from gpunode.model import (
    Check,
    CheckOptions,
    ContainerEdits,
    Device,
    Gpu,
    GpuProcess,
    HardwareEvent,
    Injection,
    InjectionSpec,
    Inventory,
    PciDevice,
    Problem,
    Rule,
    Samples,
    ScrapeContext,
)
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.watchable import Watchable

# Only commands need these, and importing them would slow the agent's start.
if TYPE_CHECKING:
    from gpunode.host.apt.sources import Repository
    from gpunode.host.apt.transaction import InstallMode
    from gpunode.host.changes import Changes
    from gpunode.runtime.model import Handler

# Installs a driver. It calls its first argument, which pauses the agent, before any change.
DriverInstaller = Callable[[Callable[[], None], "InstallMode"], "Changes"]
# Installs the modules that the GPUs need along with these kernel packages, and returns the actions.
KernelExtrasInstaller = Callable[[Sequence[str], "InstallMode"], list[str]]


@dataclass(frozen=True)
class SourceContext:
    """What the daemon provides to a source."""

    clock: Clock
    poll_interval: Callable[[], float]
    # Runs `Admin.prepare` with the privileges that the agent lacks, and returns what went wrong.
    request_preparation: Callable[[], Awaitable[Problem | None]]
    report_events: Callable[[Sequence[HardwareEvent]], None] = lambda _events: None
    # This is incremented whenever something calls for an immediate poll.
    poll_requests: Watchable[int] = field(default_factory=lambda: Watchable(0))
    metrics: Callable[[], MetricsConfig] = MetricsConfig
    # This is incremented at each `gpunode release`, after which unresponsive GPUs are retried.
    releases: Watchable[int] = field(default_factory=lambda: Watchable(0))
    # Reports a problem while a poll is still under way. None clears it.
    report_problem: Callable[[Problem | None], None] = lambda _problem: None

    def request_poll(self) -> None:
        self.poll_requests.set(self.poll_requests.value + 1)


@dataclass(frozen=True)
class LabelContext:
    """What labels depend on, besides the hardware."""

    devices: Sequence[Device] = ()
    mig_strategy: str = "none"
    machine: str | None = None
    started_at: float | None = None


@dataclass(frozen=True)
class DriverOptions:
    """The options of `gpunode driver install`. Each vendor reads those that apply to it."""

    version: str | None
    source: str
    flavour: str
    fabric_manager: str
    toolkit_version: str | None
    packages: tuple[str, ...]
    amd_packages: tuple[str, ...]
    repositories: tuple["Repository", ...]
    keys: tuple[bytes, ...]
    force: bool


@dataclass(frozen=True)
class PartitionContext:
    """What a Partitioner needs to know about the rest of the host."""

    # The root that kubelet's files are under. Simulated GPUs have a root of their own.
    host_root: Root
    # Whether the health rule with this code withdraws a GPU.
    withdraws: Callable[[str], bool]
    # Returns the codes that keep the GPU with this ID withdrawn until it is fixed or released.
    lasting_faults: Callable[[str], Sequence[str]]


class Pause(Protocol):
    """Pauses the agent, so that it closes the GPUs and no new pod gets one."""

    def paused(self, *, needs_closed_devices: bool = True) -> AbstractContextManager[None]:
        """Returns a context in which the agent is paused."""

    def end_abandoned(self) -> None:
        """Ends a pause that an interrupted run of the same command left behind."""


class Source(Protocol):
    """Observes a vendor's GPUs and says what their errors mean."""

    @property
    def empty_inventory(self) -> Inventory:
        """The inventory to use until the first poll has ended."""

    @property
    def rules(self) -> Sequence[Rule]:
        """The health rules for the codes that only this vendor reports."""

    @property
    def reset_command(self) -> str:
        """The command that resets the GPU whose PCI address is appended. It is shown, never run."""

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        """Returns the GPUs on the PCI bus, with or without a driver. None if there is no sysfs."""

    def observe(self, context: SourceContext) -> AsyncGenerator[Inventory, None]:
        """Yields the inventory after each poll, without end. It never blocks the event loop."""

    def read_log(self, message: str) -> Sequence[HardwareEvent]:
        """Returns the events in one message of the kernel's log. A pure function."""


class Devices(Protocol):
    """Says how the vendor's own device plugin advertises GPUs and gives them to containers."""

    @property
    def plugin_sockets(self) -> str:
        """A regular expression for the socket names of other device plugins for these GPUs."""

    @property
    def naming_settings(self) -> Sequence[Mapping[str, Any]]:
        """Each alternative to the default settings that gives the resources other names."""

    def default_devices(self, inventory: Inventory, profile: ConfigProfile) -> Sequence[Device]:
        """Returns every GPU and partition, as the vendor's plugin would configure it.

        Each device must carry the fault of its GPU or partition, since that is what withdraws it.
        """

    def validate(
        self, inventory: Inventory, devices: Sequence[Device], profile: ConfigProfile
    ) -> tuple[Sequence[Device], Sequence[Problem]]:
        """Withdraws the devices that the pools would advertise in a misleading way."""

    def injection_config(self, profile: ConfigProfile) -> InjectionConfig:
        """Returns the injection settings that apply to this vendor's GPUs."""

    def injection_spec(self, inventory: Inventory, config: InjectionConfig) -> InjectionSpec:
        """Returns what containers need. It reads the host's files, and never calls the driver."""

    def plugin_injection(
        self, spec: InjectionSpec, config: InjectionConfig, devices: Sequence[Device]
    ) -> Injection:
        """Returns the injection that gives the same Allocate responses as the vendor's plugin."""


class Labels(Protocol):
    """Computes Node labels under the names that the vendor's own labeller uses."""

    def labels(self, inventory: Inventory, context: LabelContext) -> Mapping[str, str]:
        """Returns the labels for an inventory. A pure function."""


class Metrics(Protocol):
    """Computes metrics under the names that the vendor's own exporter uses."""

    def samples(
        self, inventory: Inventory, config: MetricsConfig, scrape: ScrapeContext
    ) -> Iterable[Samples]:
        """Returns the series for an inventory. A pure function."""


class Processes(Protocol):
    """Finds the processes that use the vendor's GPUs. All of this needs root."""

    def describe_open_processes(self) -> str | None:
        """Names the processes that have a device open, or returns None if there are none."""

    def describe_jobs(self) -> str | None:
        """Names the processes that have a device open, except vendors' daemons and our workers."""

    def list_processes(self, gpus: Sequence[Gpu]) -> Iterable[GpuProcess]:
        """Returns the processes on these GPUs, as far as /proc and /sys show them."""

    @property
    def contexts(self) -> Callable[[Clock, float], Awaitable[Iterable[GpuProcess]]] | None:
        """Asks the driver, within a timeout, for its processes. It raises GpunodeError.

        It is None if `list_processes` already shows every process.
        """


class Diagnostics(Protocol):
    """Examines the vendor's driver for the doctor and the support bundle. It only reads."""

    @property
    def log_pattern(self) -> str:
        """A regular expression for the start of the driver's lines in the kernel's log."""

    def checks(self, options: CheckOptions) -> Sequence[Check]:
        """Returns the doctor's checks of the driver."""

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        """Returns a function for each file that the vendor's support asks for. It may hang."""


class Admin(Protocol):
    """Changes the host so that the vendor's GPUs work. All of this needs root."""

    def prepare(self, dry_run: bool) -> Iterator[str]:
        """Loads modules and creates device nodes, and yields a description of each change."""

    def wanted_modules(self, peer_memory: bool) -> Sequence[str]:
        """Returns the kernel modules to load at boot. `peer_memory` asks for legacy GPU RDMA."""

    def needs_driver(self, options: DriverOptions) -> bool:
        """Returns whether the host's hardware, or an option, calls for this vendor's driver."""

    def driver_installer(
        self, options: DriverOptions, warn: Callable[[str], None]
    ) -> DriverInstaller:
        """Returns a function that installs the driver. Raises GpunodeError if an option is missing.

        The installer calls `warn` with anything that the user must see before packages change.
        """


class Partitioner(Protocol):
    """Partitions GPUs by a named layout in a file or, with no file, by the stored layout."""

    def plan(self, file: Path | None, layout: str | None) -> tuple["Changes", list[str]]:
        """Returns what would change, and the pods on the GPUs that would change."""

    def apply(
        self, file: Path | None, layout: str | None, pause: Pause, dry_run: bool
    ) -> "Changes":
        """Partitions the GPUs that differ, and stores the layout. Refuses if one is in use."""

    def keep(self, dry_run: bool) -> "Changes":
        """Stores the current layout."""

    def restore(self, lock: AbstractContextManager[None], pause: Pause, dry_run: bool) -> "Changes":
        """Restores the stored layout after a boot. It takes the host's `lock` only if needed."""


@dataclass(frozen=True)
class ContainerToolkit:
    """A vendor's wrapper around runc, which gives GPUs to containers without gpunode."""

    handler: "Handler"
    # Whether a handler with this program gives a container the GPUs that its environment names.
    obeys_visible_devices: Callable[[str | None], bool]
    # Names the containers that would lose their GPUs at a `systemctl daemon-reload`, if any would.
    reload_hazard: Callable[[], str | None]


class MpsControl(Protocol):
    """Controls the daemons through which the pods of an `mps` pool share a GPU."""

    def refusal(self, gpu: Gpu, replicas: int) -> str | None:
        """Returns why the GPU cannot be shared in this way, or None. A pure function."""

    def started(self) -> Sequence[str]:
        """Returns the IDs of the GPUs whose daemon was started in this boot and not stopped."""

    def keep_running(self, gpu: Gpu, replicas: int) -> None:
        """Blocks until the GPU's daemon answers, with its limits set. Raises if it does not."""

    def stop(self, gpu_id: str) -> None:
        """Blocks until the GPU's daemon has stopped."""

    def edits(self, device: Device, resource: str) -> ContainerEdits:
        """Returns the container edits that a client needs besides its GPU. A pure function.

        The host path of at least one mount must contain mps/GPU-ID, by which a checkpointed
        response is recognised as belonging to a client.
        """


class Vendor(ABC):
    """One GPU vendor, as a set of small interfaces.

    The interfaces that only commands use are properties, so that a vendor can import them on first
    use and keep them from slowing the agent's start.
    """

    name: str
    source: Source
    devices: Devices
    labeller: Labels
    metrics: Metrics

    @property
    @abstractmethod
    def processes(self) -> Processes: ...

    @property
    @abstractmethod
    def diagnostics(self) -> Diagnostics: ...

    @property
    @abstractmethod
    def admin(self) -> Admin: ...

    # The rest is optional, and is None for a vendor that does not support it.

    mps: MpsControl | None = None
    # Returns a warning for each series that the config asks for and the vendor cannot give.
    config_warnings: Callable[[MetricsConfig], Iterable[str]] | None = None
    # Returns the labels that the vendor's operator would add to a Node that has these.
    operator_labels: Callable[[Mapping[str, str]], Mapping[str, str]] | None = None
    # Returns the doctor's note on what pods lack without CDI, given the reason that it is not used.
    direct_injection_note: Callable[[str], Problem] | None = None

    @property
    def toolkit(self) -> ContainerToolkit | None:
        return None

    @property
    def kernel_extras_installer(self) -> KernelExtrasInstaller | None:
        return None

    def partitioner(self, context: PartitionContext) -> Partitioner | None:
        return None
