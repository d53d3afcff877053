from dataclasses import dataclass
from pathlib import Path

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.hardware.kmsg import KernelLog
from gpunode.hardware.vendor import Vendor
from gpunode.health.store import Store
from gpunode.host.boot import boot_id
from gpunode.host.locks import command_changing_gpus
from gpunode.model import Maintenance


@dataclass(frozen=True)
class Machine:
    """The host that the agent runs on. The entry points put a real or a simulated one together."""

    root: Root
    vendors: tuple[Vendor, ...]
    kernel_log: KernelLog
    store: Store
    simulated: bool = False

    @property
    def offers_file(self) -> Path:
        """Beside the ledger, so that a simulation has its own."""
        return self.store.path.with_name(self.store.path.name.replace("health", "offers", 1))

    def maintenance(self, clock: Clock) -> Maintenance | None:
        """The pause that is in force, for a process other than the agent."""
        ledger = self.store.peek()
        if ledger.maintenance and ledger.boot_id == boot_id(self.root):
            has_expired = clock.now() >= ledger.maintenance.deadline
            if not has_expired or command_changing_gpus(self.root):
                return ledger.maintenance
        return None
