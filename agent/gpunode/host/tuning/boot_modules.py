"""Plans the kernel modules to load now and at every boot."""

from collections.abc import Sequence
from functools import partial

from gpunode.host import boot, dropins, modules, programs
from gpunode.host.modules import is_built_in
from gpunode.host.tuning.plan import HEADER, TuningPlan
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

FILE = "/etc/modules-load.d/gpunode.conf"
# Pod networks need br_netfilter and images need overlay. NVIDIA's module has long depended on the
# other two.
DEFAULT_MODULES = ("br_netfilter", "i2c_core", "ipmi_msghandler", "overlay")


def plan_modules(
    plan: TuningPlan, root: Root, names: Sequence[str], gpu_names: Sequence[str], is_booted: bool
) -> None:
    """Adds the modules to the plan. Raises if one is missing, unless it is a GPU's.

    A GPU's module may still be waiting for its driver package or a reboot.
    """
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
    """Whether a module is loaded or built in. A built-in one is often missing from /sys/module."""
    release = boot.running_kernel(root)
    return modules.is_loaded(root, name) or is_built_in(root, release, name)


def is_listed(root: Root, file: str, name: str) -> bool:
    """Returns whether a list of modules, in the format of modules-load.d, has this one."""
    lines = dropins.text_of(root, file).replace("-", "_").splitlines()
    return [name.replace("-", "_")] in (line.split()[:1] for line in lines)


def _try_loading(plan: TuningPlan, root: Root, name: str) -> None:
    try:
        modules.load(root, name)
    except GpunodeError as error:
        plan.warnings.append(f"The GPUs cannot work yet: {error}. See `gpunode doctor`.")
