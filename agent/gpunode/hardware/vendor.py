"""The interface behind which all knowledge of one GPU vendor lives."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gpunode.base.clock import Clock
from gpunode.model import Check, Inquiry, Inventory, PciDevice, Problem


@dataclass(frozen=True)
class Services:
    """What the daemon lends to a source."""

    clock: Clock
    poll_interval: Callable[[], float]
    # Has `Vendor.prepare` run with the privileges that the daemon lacks. Returns what went wrong.
    request_preparation: Callable[[], Awaitable[Problem | None]]


class Vendor(Protocol):
    @property
    def unobserved(self) -> Inventory:
        """The inventory until the first observation is in."""

    def observe(self, services: Services) -> AsyncGenerator[Inventory, None]:
        """Yield what can be seen now, again and again. Never blocks the event loop."""

    def labels(self, inventory: Inventory) -> Mapping[str, str]:
        """The Node labels for an inventory. A pure function."""

    def prepare(self, dry_run: bool) -> Iterator[str]:
        """Load modules and create device nodes, yielding each change. Needs root."""

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        """Its GPUs on the bus, with or without a driver. None if there is no sysfs."""

    def checks(self, inquiry: Inquiry) -> Sequence[Check]:
        """The doctor's checks of the driver. They only read."""

    def operator_labels(self, labels: Mapping[str, str]) -> Mapping[str, str]:
        """What the vendor's own operator would add to a Node that has these labels."""
