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

from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.config.metrics import MetricsConfig
from gpunode.config.serving import InjectionConfig, Serving
from gpunode.model import (
    Check,
    Edits,
    Gpu,
    Inquiry,
    Inventory,
    Kit,
    PciDevice,
    Problem,
    Rule,
    Samples,
    Scrape,
    Signal,
    Unit,
    Use,
)


@dataclass(frozen=True)
class Services:
    """What the daemon lends to a source."""

    clock: Clock
    poll_interval: Callable[[], float]
    # Has `Vendor.prepare` run with the privileges that the daemon lacks. Returns what went wrong.
    request_preparation: Callable[[], Awaitable[Problem | None]]
    report_events: Callable[[Sequence[Signal]], None] = lambda _signals: None
    # Counts the reasons for polling without delay.
    nudges: Latest[int] = field(default_factory=lambda: Latest(0))
    metrics: Callable[[], MetricsConfig] = MetricsConfig
    # Counts the operator's releases. After each, the GPUs that do not answer are tried at once.
    releases: Latest[int] = field(default_factory=lambda: Latest(0))
    # Shows a problem while a poll is still under way, or with None takes it away.
    report_problem: Callable[[Problem | None], None] = lambda _problem: None

    def nudge(self) -> None:
        self.nudges.set(self.nudges.value + 1)


@dataclass(frozen=True)
class Circumstances:
    """What labels depend on, besides the hardware."""

    units: Sequence[Unit] = ()
    mig_strategy: str = "none"
    machine: str | None = None
    started_at: float | None = None


class Multiplexer(Protocol):
    """A daemon through which the pods of an `mps` pool share a GPU."""

    def refusal(self, gpu: Gpu, replicas: int) -> str | None:
        """Why the GPU cannot be shared so. A pure function."""

    def started(self) -> Sequence[str]:
        """The GPUs for which it was started in this boot, and not stopped."""

    def keep_running(self, gpu: Gpu, replicas: int) -> None:
        """Return once it answers, with its limits set. Blocks, and raises if it does not."""

    def stop(self, gpu_id: str) -> None:
        """Blocks."""

    def edits(self, unit: Unit, resource: str) -> Edits:
        """What a client needs besides its GPU. A pure function."""


class Vendor(Protocol):
    @property
    def multiplexer(self) -> Multiplexer: ...

    @property
    def unobserved(self) -> Inventory:
        """The inventory until the first observation is in."""

    @property
    def rules(self) -> Sequence[Rule]:
        """For the codes of its own that it reports."""

    @property
    def reset_command(self) -> str:
        """Resets the GPU whose PCI address is appended. We quote it, and never run it."""

    @property
    def plugin_sockets(self) -> str:
        """A pattern for the names of the sockets on which other plugins serve its GPUs."""

    def observe(self, services: Services) -> AsyncGenerator[Inventory, None]:
        """Yield what can be seen now, again and again. Never blocks the event loop."""

    def read_log(self, message: str) -> Sequence[Signal]:
        """The events in one message of the kernel's. A pure function."""

    def holders(self) -> str | None:
        """Names the processes that have the driver open. Needs root."""

    def jobs(self) -> str | None:
        """Names those of them that are not its daemons, or ours."""

    def uses(self, gpus: Sequence[Gpu]) -> Iterable[Use]:
        """The processes on these GPUs, as far as the kernel's files show. Needs root."""

    async def contexts(self, clock: Clock, timeout: float) -> Iterable[Use]:
        """Those that only the driver knows of. Raises GpunodeError if it does not say."""

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        """What its support would ask for, by file name. Each step may call the driver, and hang."""

    def stock_units(self, inventory: Inventory, serving: Serving) -> Sequence[Unit]:
        """Every GPU and slice as its own plugin would offer it, or not. A pure function."""

    def vet(
        self, inventory: Inventory, units: Sequence[Unit], serving: Serving
    ) -> tuple[Sequence[Unit], Sequence[Problem]]:
        """Withdraws what cannot be served truthfully, once the pools have had their say."""

    def injection(self, serving: Serving) -> InjectionConfig:
        """The settings that apply to its GPUs."""

    def kit(self, inventory: Inventory, config: InjectionConfig) -> Kit:
        """What containers need. It reads the host's files, and never calls the driver."""

    def stock_edits(self, kit: Kit, config: InjectionConfig, units: Sequence[Unit]) -> Edits:
        """The reply of the vendor's own plugin."""

    def labels(self, inventory: Inventory, given: Circumstances) -> Mapping[str, str]:
        """The Node labels for an inventory. A pure function."""

    def samples(
        self, inventory: Inventory, config: MetricsConfig, scrape: Scrape
    ) -> Iterable[Samples]:
        """The series of the vendor's own exporter. A pure function."""

    def warnings(self, config: MetricsConfig) -> Iterable[str]:
        """About the series that are asked for and cannot be had."""

    def prepare(self, dry_run: bool) -> Iterator[str]:
        """Load modules and create device nodes, yielding each change. Needs root."""

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        """Its GPUs on the bus, with or without a driver. None if there is no sysfs."""

    def checks(self, inquiry: Inquiry) -> Sequence[Check]:
        """The doctor's checks of the driver. They only read."""

    def operator_labels(self, labels: Mapping[str, str]) -> Mapping[str, str]:
        """What the vendor's own operator would add to a Node that has these labels."""
