"""Examines NVIDIA's driver for the doctor and the support bundle.

The bundle does not use nvidia-bug-report.sh, which would list the arguments of jobs.
"""

import asyncio
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from gpunode.host import programs
from gpunode.model import Check, CheckOptions, Stage
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.checks import devices, fabric, library, module, reboot

# This matches nvidia-smi's list of processes, up to the next known heading or the next GPU.
PROCESS_LIST = re.compile(
    r"^    Processes\b.*?(?=^    Capabilities$|^GPU [0-9A-F]+:|\Z)", re.M | re.S
)


@dataclass(frozen=True)
class NvidiaDiagnostics:
    """The Diagnostics interface for NVIDIA's GPUs."""

    root: Root
    worker_command: Sequence[str]
    log_pattern = r"NVRM:|nvidia[\w-]*:"

    def checks(self, options: CheckOptions) -> Sequence[Check]:
        root = self.root
        # A sandbox may show no PCI bus, and still have a working driver.
        if not kernel.find_host_gpus(root) and not root.exists(kernel.CONTROL_NODE):
            return []
        ask_nvml = partial(library.examine_nvml, root, self.worker_command, options)
        checks = [
            Check(Stage.MODULE, "the nvidia module", partial(module.examine, root, options)),
            *([] if options.is_passive else [Check(Stage.LIBRARY, "NVML", ask_nvml)]),
            Check(Stage.DEVICES, "the device nodes", partial(devices.examine, root)),
            Check(
                Stage.DEVICES, "the containers' devices", partial(devices.examine_containers, root)
            ),
        ]
        on_disk = [
            Check(Stage.LIBRARY, "the library's file", partial(library.examine_file, root)),
            Check(Stage.FABRIC, "Fabric Manager", partial(fabric.examine_manager, root, options)),
            Check(Stage.REBOOT, "the next boot", partial(reboot.examine, root, options)),
        ]
        return checks if options.simulated else checks + on_disk

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        if kernel.find_gpus(self.root) == () and not kernel.is_loaded(self.root):
            return {}
        return {
            "nvidia/nvml.json": partial(self._nvml_report, timeout),
            "nvidia/nvidia-smi.txt": partial(self._nvidia_smi_output, timeout),
            "nvidia/proc.txt": self._proc_files,
        }

    def _nvml_report(self, timeout: float) -> str:
        self._require_driver()
        report = asyncio.run(library.read_nvml(self.worker_command, timeout))
        return json.dumps(asdict(report), indent=2)

    def _nvidia_smi_output(self, timeout: float) -> str:
        self._require_driver()
        # nvidia-smi fails if a GPU is dead, and its error message is then the evidence.
        done = programs.run(self.root, "nvidia-smi", "--query", timeout=0.9 * timeout, check=False)
        return PROCESS_LIST.sub("", done.stdout) + done.stderr

    def _proc_files(self) -> str:
        addresses = self.root.names(f"{kernel.PROC}/gpus") or ()
        names = "version", "params", *(f"gpus/{address}/information" for address in addresses)
        return self.root.read_all(f"{kernel.PROC}/{name}" for name in names)

    def _require_driver(self) -> None:
        """Raises unless the driver is set up, since NVML would otherwise set it up itself."""
        if not devices.are_ready_for_nvml(self.root):
            raise GpunodeError("the driver is not loaded, or has no device nodes")
