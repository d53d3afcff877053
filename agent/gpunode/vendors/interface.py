"""The interface behind which all knowledge of one GPU vendor lives."""

from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from typing import Protocol

from gpunode.config.metrics import MetricsConfig
from gpunode.config.profile import InjectionConfig, Profile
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
from gpunode.util.watchable import Watchable


@dataclass(frozen=True)
class SourceContext:
    """What the daemon lends to a source."""

    clock: Clock
    poll_interval: Callable[[], float]
    # Has `Admin.prepare` run with the privileges that the daemon lacks. Returns what went wrong.
    request_preparation: Callable[[], Awaitable[Problem | None]]
    report_events: Callable[[Sequence[HardwareEvent]], None] = lambda _signals: None
    # Counts the reasons for polling without delay.
    poll_requests: Watchable[int] = field(default_factory=lambda: Watchable(0))
    metrics: Callable[[], MetricsConfig] = MetricsConfig
    # Counts the operator's releases. After each, the GPUs that do not answer are tried at once.
    releases: Watchable[int] = field(default_factory=lambda: Watchable(0))
    # Shows a problem while a poll is still under way, or with None takes it away.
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


class Source(Protocol):
    """Observes a vendor's GPUs and says what their errors mean."""

    @property
    def empty_inventory(self) -> Inventory:
        """The inventory that stands in until the first observation."""

    @property
    def rules(self) -> Sequence[Rule]:
        """The health rules for the codes that only this vendor reports."""

    @property
    def reset_command(self) -> str:
        """The command that resets the GPU whose PCI address is appended. It is only ever quoted."""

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
        """A pattern for the names of the sockets of other device plugins for these GPUs."""

    def default_devices(self, inventory: Inventory, profile: Profile) -> Sequence[Device]:
        """Returns every GPU and partition, as the vendor's plugin would configure it."""

    def validate(
        self, inventory: Inventory, devices: Sequence[Device], profile: Profile
    ) -> tuple[Sequence[Device], Sequence[Problem]]:
        """Withdraws the devices that the pools would advertise in a misleading way."""

    def injection_config(self, profile: Profile) -> InjectionConfig:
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

    def holders(self) -> str | None:
        """Names the processes that have a device open, or returns None if there are none."""

    def jobs(self) -> str | None:
        """Names those of the holders that are neither the vendor's daemons nor our workers."""

    def uses(self, gpus: Sequence[Gpu]) -> Iterable[GpuProcess]:
        """Returns the processes on these GPUs, as far as the kernel's files show them."""

    async def contexts(self, clock: Clock, timeout: float) -> Iterable[GpuProcess]:
        """Returns the processes that only the driver knows of. Raises GpunodeError."""


class Diagnostics(Protocol):
    """Examines the vendor's driver for the doctor and the support bundle. It only reads."""

    def checks(self, options: CheckOptions) -> Sequence[Check]:
        """Returns the doctor's checks of the driver."""

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        """Returns a step for each file that the vendor's support asks for. A step may hang."""

    def operator_labels(self, labels: Mapping[str, str]) -> Mapping[str, str]:
        """Returns the labels that the vendor's operator would add to a Node that has these."""


class Admin(Protocol):
    """Changes the host so that the vendor's GPUs work. All of this needs root."""

    def prepare(self, dry_run: bool) -> Iterator[str]:
        """Loads modules and creates device nodes, and yields a description of each change."""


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
        """Returns what a client needs besides its GPU. A pure function."""


class Vendor(Protocol):
    """One GPU vendor, as a set of small interfaces.

    A vendor imports the interfaces that only commands use when they are first asked for, so that
    they do not slow the agent's start.
    """

    @property
    def name(self) -> str: ...
    @property
    def source(self) -> Source: ...
    @property
    def devices(self) -> Devices: ...
    @property
    def labeller(self) -> Labels: ...
    @property
    def metrics(self) -> Metrics: ...
    @property
    def processes(self) -> Processes: ...
    @property
    def diagnostics(self) -> Diagnostics: ...
    @property
    def admin(self) -> Admin: ...
    @property
    def mps(self) -> MpsControl | None:
        """None if the vendor has no Multi-Process Service."""

    def config_warnings(self, config: MetricsConfig) -> Iterable[str]:
        """Returns a warning for each series that the config asks for and the vendor cannot give."""
