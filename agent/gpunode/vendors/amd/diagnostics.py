"""Examines amdgpu for the doctor and the support bundle."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

from gpunode.model import Check, CheckOptions
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.worker_client import WorkerProcess
from gpunode.vendors.amd import kernel
from gpunode.vendors.amd.checks import driver_checks
from gpunode.vendors.amd.report import SysfsReport, parse_report


@dataclass(frozen=True)
class AmdDiagnostics:
    """The Diagnostics interface for AMD's GPUs."""

    root: Root
    worker_command: Sequence[str]
    log_pattern = r"amdgpu:|kfd |\[drm:amdgpu"

    def checks(self, options: CheckOptions) -> Sequence[Check]:
        return driver_checks(self.root, options)

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        def sysfs() -> str:
            return json.dumps(asdict(asyncio.run(self.report(Clock(), timeout))), indent=2)

        return {"amd/sysfs.json": sysfs} if kernel.find_host_gpus(self.root) else {}

    async def report(self, clock: Clock, timeout: float) -> SysfsReport:
        """Returns one reading of sysfs, taken by a worker that is started for it."""
        gpus = kernel.find_host_gpus(self.root)
        bound = (gpu.address for gpu in gpus if gpu.driver == kernel.MODULE)
        async with WorkerProcess(self.worker_command, clock) as worker:
            return parse_report(await worker.ask(" ".join(bound), timeout))
