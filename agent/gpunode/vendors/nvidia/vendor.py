"""The Vendor interface for NVIDIA."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from gpunode.config.metrics import MetricsConfig
from gpunode.util.root import Root
from gpunode.util.worker_client import python_command
from gpunode.vendors.interface import (
    Admin,
    Devices,
    Diagnostics,
    Labels,
    Metrics,
    MpsControl,
    Processes,
    Source,
)
from gpunode.vendors.nvidia import fields, labels, metrics
from gpunode.vendors.nvidia.devices import NvidiaDevices
from gpunode.vendors.nvidia.mps import Mps
from gpunode.vendors.nvidia.source import NvidiaSource


class Nvidia:
    """NVIDIA's GPUs. The simulator passes its own `worker_command`."""

    name = "nvidia"

    def __init__(self, root: Root, worker_command: Sequence[str] | None = None) -> None:
        self.root = root
        self.worker_command = worker_command or python_command(
            "gpunode.vendors.nvidia.worker.session", str(root.directory)
        )
        self.source: Source = NvidiaSource(root, self.worker_command)
        self.devices: Devices = NvidiaDevices(root)
        self.labeller: Labels = labels
        self.metrics: Metrics = metrics
        self.mps: MpsControl | None = Mps(root)

    @cached_property
    def processes(self) -> Processes:
        from gpunode.vendors.nvidia.processes import NvidiaProcesses

        return NvidiaProcesses(self.root, self.worker_command)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        from gpunode.vendors.nvidia.diagnostics import NvidiaDiagnostics

        return NvidiaDiagnostics(self.root, self.worker_command)

    @cached_property
    def admin(self) -> Admin:
        from gpunode.vendors.nvidia.admin import NvidiaAdmin

        return NvidiaAdmin(self.root)

    def config_warnings(self, config: MetricsConfig) -> Iterable[str]:
        return fields.warnings(config.dcgm)
