"""Modules that are loaded now and at every boot."""

from collections.abc import Sequence
from functools import partial

from gpunode.host import boot, dropins, module_files, modules, programs
from gpunode.host.tuning.plan import HEADER, Plan
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

FILE = "/etc/modules-load.d/gpunode.conf"
# For pod networks and images, and the two that NVIDIA's module has long been built against.
USUAL_MODULES = ("br_netfilter", "i2c_core", "ipmi_msghandler", "overlay")


def plan_modules(
    plan: Plan, root: Root, names: Sequence[str], gpu_names: Sequence[str], is_booted: bool
) -> None:
    """A GPU's module may await its driver or a reboot, so only the others must load."""
    wanted = list(dict.fromkeys((*names, *gpu_names)))
    for name in [name for name in wanted if is_booted and not is_active(root, name)]:
        if programs.run(root, "modprobe", "--dry-run", "--", name, check=False).returncode == 0:
            load = partial(modules.load, root, name)
            if name in gpu_names:
                load = partial(_try_loading, plan, root, name)
            plan.steps[f"load the module {name}"] = load
            continue
        absent = f"kernel {boot.running_kernel(root)} has no module {name}"
        if name not in gpu_names:
            raise GpunodeError(f"{absent}. Install it, or leave it out of the list.")
        plan.warnings.append(f"The GPUs cannot work yet: {absent}. See `gpunode doctor`.")
    plan.files[FILE] = HEADER + "".join(f"{name}\n" for name in wanted)


def is_active(root: Root, name: str) -> bool:
    """A built-in module is often in neither /proc/modules nor /sys/module."""
    release = boot.running_kernel(root)
    return modules.is_loaded(root, name) or module_files.is_built_in(root, release, name)


def is_listed(root: Root, file: str, name: str) -> bool:
    """Returns whether a list of modules, in the format of modules-load.d, has this one."""
    lines = dropins.text_of(root, file).replace("-", "_").splitlines()
    return [name.replace("-", "_")] in (line.split()[:1] for line in lines)


def _try_loading(plan: Plan, root: Root, name: str) -> None:
    try:
        modules.load(root, name)
    except GpunodeError as error:
        plan.warnings.append(f"The GPUs cannot work yet: {error}. See `gpunode doctor`.")
