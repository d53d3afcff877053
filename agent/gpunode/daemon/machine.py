from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpunode.health.store import LedgerStore
from gpunode.host.boot import boot_id
from gpunode.host.kmsg import KernelLog
from gpunode.host.locks import command_changing_gpus
from gpunode.model import Maintenance
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

if TYPE_CHECKING:
    from gpunode.exporter.exposition import VendorMetrics


@dataclass(frozen=True)
class Machine:
    """The host that the agent runs on. The entry points put a real or a simulated one together."""

    root: Root
    vendors: tuple[Vendor, ...]
    kernel_log: KernelLog
    store: LedgerStore
    simulated: bool = False

    @property
    def offers_file(self) -> Path:
        """Beside the ledger, so that a simulation has its own."""
        return self.store.path.with_name(self.store.path.name.replace("health", "offers", 1))

    @property
    def vendor_metrics(self) -> "VendorMetrics":
        return {vendor.name: vendor.metrics.samples for vendor in self.vendors}

    def maintenance(self, clock: Clock) -> Maintenance | None:
        """The pause that is in force, for a process other than the agent."""
        ledger = self.store.peek()
        if ledger.maintenance and ledger.boot_id == boot_id(self.root):
            has_expired = clock.now() >= ledger.maintenance.deadline
            if not has_expired or command_changing_gpus(self.root):
                return ledger.maintenance
        return None
