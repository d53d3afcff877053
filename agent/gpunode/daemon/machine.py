"""The host as the agent sees it: its root, its vendors, its kernel log and its state files."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpunode.health.store import LedgerStore
from gpunode.host.boot import boot_id
from gpunode.host.kmsg import KernelLog
from gpunode.host.locks import command_changing_gpus
from gpunode.model import PauseState
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

if TYPE_CHECKING:
    from gpunode.exporter.exposition import VendorMetrics

ADVERTISED_FILE = "/var/lib/gpunode/offers.json"


@dataclass(frozen=True)
class Machine:
    """The host that the agent runs on. The entry points build a real or a simulated one."""

    root: Root
    vendors: tuple[Vendor, ...]
    kernel_log: KernelLog
    store: LedgerStore
    simulated: bool = False
    # The host path at which the advertised resources are saved. Each simulation has its own.
    advertised_path: str = ADVERTISED_FILE

    @property
    def advertised_file(self) -> Path:
        return self.root.path(self.advertised_path)

    @property
    def vendor_metrics(self) -> "VendorMetrics":
        return {vendor.name: vendor.metrics.samples for vendor in self.vendors}

    def maintenance(self, clock: Clock) -> PauseState | None:
        """Returns the pause that is in force, if any. It is for processes other than the agent."""
        ledger = self.store.peek()
        if ledger.maintenance and ledger.boot_id == boot_id(self.root):
            has_expired = clock.now() >= ledger.maintenance.deadline
            if not has_expired or command_changing_gpus(self.root):
                return ledger.maintenance
        return None
