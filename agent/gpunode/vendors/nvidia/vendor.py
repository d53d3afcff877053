"""The Vendor interface for NVIDIA."""

from collections.abc import Sequence
from functools import cached_property, partial

from gpunode.util.root import Root
from gpunode.util.worker_client import python_command
from gpunode.vendors.interface import (
    Admin,
    ContainerToolkit,
    Diagnostics,
    KernelExtrasInstaller,
    PartitionContext,
    Partitioner,
    Processes,
    Vendor,
)
from gpunode.vendors.nvidia import fields, labels, metrics, problems, runtime
from gpunode.vendors.nvidia.devices import NvidiaDevices
from gpunode.vendors.nvidia.mps import NvidiaMps
from gpunode.vendors.nvidia.source import NvidiaSource


class Nvidia(Vendor):
    """NVIDIA's GPUs. The simulator passes its own `worker_command`."""

    name = "nvidia"

    def __init__(self, root: Root, worker_command: Sequence[str] | None = None) -> None:
        self.root = root
        self.worker_command = worker_command or python_command(
            "gpunode.vendors.nvidia.worker.session", str(root.directory)
        )
        self.source = NvidiaSource(root, self.worker_command)
        self.devices = NvidiaDevices(root)
        self.labeller = labels
        self.metrics = metrics
        self.mps = NvidiaMps(root)
        self.config_warnings = lambda config: fields.warnings(config.dcgm)
        self.operator_labels = labels.operator_labels
        self.direct_injection_note = problems.no_hooks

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

    @cached_property
    def toolkit(self) -> ContainerToolkit:
        from gpunode.runtime.model import Handler
        from gpunode.vendors.nvidia.processes import reload_hazard

        return ContainerToolkit(
            Handler(
                runtime.HANDLER_NAME,
                runtime.HANDLER_PROGRAM,
                runtime.RISK_AS_DEFAULT,
                runtime.RISK_IF_MISSING,
            ),
            partial(runtime.obeys_visible_devices, self.root),
            partial(reload_hazard, self.root),
        )

    @cached_property
    def kernel_extras_installer(self) -> KernelExtrasInstaller:
        from gpunode.vendors.nvidia.install import switch_modules

        return partial(switch_modules.install_for_kernels, self.root)

    def partitioner(self, context: PartitionContext) -> Partitioner:
        from gpunode.vendors.nvidia.partitioner import MigPartitioner

        return MigPartitioner(self.root, self.worker_command, context)
