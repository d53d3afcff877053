"""Reasons to refuse a transaction that apt would carry out."""

from collections.abc import Collection, Iterable

from gpunode.host import module_files, programs
from gpunode.host.apt.transaction import NODE_SOFTWARE, AptStep
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia import processes
from gpunode.vendors.nvidia.install import names
from gpunode.vendors.nvidia.install.plan import Plan


def refuse_run_file_driver(root: Root) -> None:
    if uninstaller := programs.find(root, "nvidia-uninstall"):
        raise GpunodeError(
            "this host's driver came from NVIDIA's .run installer, whose files packages would "
            f"only partly replace: drain the node and run {uninstaller} first"
        )


def refuse_side_effects(plan: Plan, held_by_others: Collection[str]) -> None:
    touched = [step for step in plan.steps if step.before]
    _refuse(
        (step for step in touched if NODE_SOFTWARE.fullmatch(step.name)),
        "which running pods depend on: do that yourself on a drained node, or choose another "
        "version",
    )
    _refuse(
        (step for step in touched if not step.after and not _is_replaceable(step, plan)),
        "which is not part of the driver: remove it yourself, or choose another version",
    )
    _refuse(
        (step for step in plan.steps if step.name in held_by_others and step.before != step.after),
        "against a hold that gpunode did not set: lift it with apt-mark unhold",
    )


def refuse_unsigned_replacement(root: Root, plan: Plan, installed: Collection[str]) -> None:
    """A module that DKMS builds takes precedence over the distribution's signed one."""
    prebuilt = [name for name in installed if names.module_flavour(name)]
    adds_dkms = any(step.after and names.is_dkms_module(step.name) for step in plan.steps)
    is_first_dkms = adds_dkms and not any(map(names.is_dkms_module, installed))
    if prebuilt and is_first_dkms and module_files.requires_signatures(root):
        raise GpunodeError(
            f"under Secure Boot, DKMS would replace the signed {listed(sorted(prebuilt))}: name "
            "the prebuilt packages with --package, or install DKMS's and enrol its key yourself"
        )


def refuse_while_in_use(root: Root, plan: Plan) -> None:
    is_replacing = any(step.before and names.is_driver(step.name) for step in plan.steps)
    if is_replacing and (who := processes.jobs(root)):
        raise GpunodeError(
            f"the GPUs are in use by {who}, and no program can start on them between replacing "
            "the driver and a reboot: drain the node, or use --force"
        )
    if plan.steps and (hazard := processes.reload_hazard(root)):
        raise GpunodeError(f"{hazard}, and packages cause one: drain the node, or use --force")


def _refuse(steps: Iterable[AptStep], reason: str) -> None:
    if harmful := listed(map(str, steps)):
        raise GpunodeError(f"apt would {harmful}, {reason}")


def _is_replaceable(step: AptStep, plan: Plan) -> bool:
    if names.is_toolkit(step.name):
        return names.TOOLKIT[0] in plan.members
    return names.comes_with_driver(step.name, step.before or "")
