"""The Vendor interface for AMD."""

from collections.abc import Sequence
from functools import cached_property

from gpunode.util.root import Root
from gpunode.util.worker_client import python_command
from gpunode.vendors.amd import labels, metrics
from gpunode.vendors.amd.devices import AmdDevices
from gpunode.vendors.amd.source import AmdSource
from gpunode.vendors.interface import (
    Admin,
    Diagnostics,
    Processes,
    Vendor,
)


class Amd(Vendor):
    """AMD's GPUs. The simulator passes its own `worker_command`."""

    name = "amd"

    def __init__(self, root: Root, worker_command: Sequence[str] | None = None) -> None:
        self.root = root
        self.worker_command = worker_command or python_command(
            "gpunode.vendors.amd.worker", str(root.directory)
        )
        self.source = AmdSource(root, self.worker_command)
        self.devices = AmdDevices()
        self.labeller = labels
        self.metrics = metrics

    @cached_property
    def processes(self) -> Processes:
        from gpunode.vendors.amd.processes import AmdProcesses

        return AmdProcesses(self.root)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        from gpunode.vendors.amd.diagnostics import AmdDiagnostics

        return AmdDiagnostics(self.root, self.worker_command)

    @cached_property
    def admin(self) -> Admin:
        from gpunode.vendors.amd.admin import AmdAdmin

        return AmdAdmin(self.root)
