"""Checks that raise GpunodeError for an installation that apt would allow but that does harm."""

from collections.abc import Collection, Iterable

from gpunode.host import modules, programs
from gpunode.host.apt.transaction import NODE_SOFTWARE, AptStep
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia import processes
from gpunode.vendors.nvidia.install import names
from gpunode.vendors.nvidia.install.plan import InstallPlan


def refuse_run_file_driver(root: Root) -> None:
    """Refuses a host whose driver was installed by NVIDIA's .run installer."""
    if uninstaller := programs.find(root, "nvidia-uninstall"):
        raise GpunodeError(
            "this host's driver came from NVIDIA's .run installer, and packages would replace "
            f"only some of its files. Drain the node and run {uninstaller} first."
        )


def refuse_side_effects(plan: InstallPlan, held_by_others: Collection[str]) -> None:
    """Refuses to change kubelet or a runtime, remove other software, or override an apt hold."""
    existing = [step for step in plan.steps if step.before]
    _refuse(
        (step for step in existing if NODE_SOFTWARE.fullmatch(step.name)),
        "which running pods depend on. Make that change yourself on a drained node, or choose "
        "another driver version.",
    )
    _refuse(
        (step for step in existing if not step.after and not _may_remove(step, plan)),
        "which is not part of the driver. Remove it yourself, or choose another driver version.",
    )
    _refuse(
        (step for step in plan.steps if step.name in held_by_others and step.before != step.after),
        "despite an apt hold that gpunode did not set. Remove the hold with `apt-mark unhold`.",
    )


def refuse_unsigned_replacement(root: Root, plan: InstallPlan, installed: Collection[str]) -> None:
    """Refuses to add DKMS's module beside a prebuilt one if the kernel requires signed modules.

    The module that DKMS builds would take precedence over the distribution's signed one.
    """
    prebuilt = [name for name in installed if names.module_flavour(name)]
    adds_dkms = any(step.after and names.is_dkms_module(step.name) for step in plan.steps)
    is_first_dkms = adds_dkms and not any(map(names.is_dkms_module, installed))
    if prebuilt and is_first_dkms and modules.requires_signatures(root):
        raise GpunodeError(
            f"DKMS would replace the signed {listed(sorted(prebuilt))} with a module that Secure "
            "Boot may reject. Name the prebuilt packages with --package, or install the DKMS "
            "package and enrol its signing key yourself."
        )


def refuse_while_in_use(root: Root, plan: InstallPlan) -> None:
    """Refuses a transaction that would harm the jobs that are running on the GPUs."""
    is_replacing = any(step.before and names.is_driver(step.name) for step in plan.steps)
    if is_replacing and (jobs := processes.jobs(root)):
        raise GpunodeError(
            f"the GPUs are in use by {jobs}, and no program can start on them after the driver is "
            "replaced until the host reboots. Drain the node, or use --force."
        )
    if plan.steps and (hazard := processes.reload_hazard(root)):
        raise GpunodeError(
            f"{hazard}, and installing packages reloads systemd. Drain the node, or use --force."
        )


def _refuse(steps: Iterable[AptStep], reason: str) -> None:
    if harmful := listed(map(str, steps)):
        raise GpunodeError(f"apt would {harmful}, {reason}")


def _may_remove(step: AptStep, plan: InstallPlan) -> bool:
    """Returns whether a package belongs to the driver, or to a toolkit that the plan replaces."""
    if names.is_toolkit(step.name):
        return names.TOOLKIT[0] in plan.pinned
    return names.comes_with_driver(step.name, step.before or "")
