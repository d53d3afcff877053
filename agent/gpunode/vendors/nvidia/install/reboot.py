"""Whether the installed driver is the one at work, judged from the host as it is now."""

from gpunode.host import boot
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.install import switch_modules
from gpunode.vendors.nvidia.install.needs import Needs
from gpunode.vendors.nvidia.install.plan import Plan


def reasons_to_reboot(root: Root, needs: Needs, plan: Plan) -> list[str]:
    reasons = []
    if taken := [gpu.address for gpu in needs.gpus if gpu.driver == "nouveau"]:
        reasons.append(f"nouveau holds {listed(taken)}")
    version, flavour = kernel.module_version(root), kernel.loaded_flavour(root)
    if version and version != plan.version:
        reasons.append(f"the loaded module is {version}, not {plan.version}")
    elif flavour and plan.flavour and flavour is not plan.flavour:
        reasons.append(f"the loaded module is the {flavour.value} one")
    running = boot.running_kernel(root)
    if not plan.headers.cover_running_kernel and not kernel.is_loaded(root):
        reasons.append(f"there are no headers for the running kernel, {running}")
    if not plan.module_packages.cover_running_kernel and switch_modules.unloaded(root):
        reasons.append(f"the running kernel, {running}, lacks Fabric Manager's modules")
    return reasons
