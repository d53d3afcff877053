"""The doctor's checks of NVIDIA's driver."""

from collections.abc import Sequence
from functools import partial

from gpunode.model import Check, CheckOptions, Stage
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.checks import devices, fabric, library, module, reboot


def driver_checks(root: Root, worker_command: Sequence[str], options: CheckOptions) -> list[Check]:
    # A sandbox may show no PCI bus, and still have a working driver.
    if not kernel.find_host_gpus(root) and not root.exists(kernel.CONTROL_NODE):
        return []
    ask_nvml = partial(library.examine_nvml, root, worker_command, options)
    checks = [
        Check(Stage.MODULE, "the nvidia module", partial(module.examine, root, options)),
        *([] if options.is_passive else [Check(Stage.LIBRARY, "NVML", ask_nvml)]),
        Check(Stage.DEVICES, "the device nodes", partial(devices.examine, root)),
        Check(Stage.DEVICES, "the containers' devices", partial(devices.examine_containers, root)),
    ]
    on_disk = [
        Check(Stage.LIBRARY, "the library's file", partial(library.examine_file, root)),
        Check(Stage.FABRIC, "Fabric Manager", partial(fabric.examine_manager, root, options)),
        Check(Stage.REBOOT, "the next boot", partial(reboot.examine, root, options)),
    ]
    return checks if options.simulated else checks + on_disk
