"""Reasons to refuse a transaction that apt would carry out."""

import re
from collections.abc import Collection, Iterable

from gpunode.base.errors import GpunodeError
from gpunode.base.root import Root
from gpunode.base.text import listed, printable
from gpunode.hardware.nvidia.install import names
from gpunode.hardware.nvidia.install.plan import Plan
from gpunode.host import programs
from gpunode.host.apt.transaction import Step
from gpunode.host.processes import Process, processes

NODE_SOFTWARE = re.compile(
    r"kube(let|adm)|(moby-)?(containerd(\.io)?|runc|engine)|cri-o(-runc)?|crun|docker(-ce|\.io)"
)
# As /proc has them, cut to 15 characters. Each holds the GPUs for as long as it runs.
NVIDIA_DAEMONS = (
    "nv-fabricmanage",
    "nv-hostengine",
    "nvidia-cuda-mps",
    "nvidia-gridd",
    "nvidia-imex",
    "nvidia-persiste",
    "nvidia-powerd",
)
OWN_WORKER = "gpunode.hardware.nvidia.nvml"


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
        (step for step in touched if not step.after and not _is_replaceable(step.name, plan)),
        "which is not part of the driver: remove it yourself, or choose another version",
    )
    _refuse(
        (step for step in plan.steps if step.name in held_by_others and step.before != step.after),
        "against a hold that gpunode did not set: lift it with apt-mark unhold",
    )


def refuse_while_in_use(root: Root, plan: Plan) -> None:
    if not any(step.before and names.is_driver(step.name) for step in plan.steps):
        return
    holders = sorted(filter(_is_user, processes(root)), key=lambda process: process.pid)
    if holders:
        who = listed((f"{printable(each.name)} (pid {each.pid})" for each in holders), at_most=16)
        raise GpunodeError(
            f"the GPUs are in use by {who}, and no program can start on them between replacing "
            "the driver and a reboot: drain the node, or use --force"
        )


def _refuse(steps: Iterable[Step], reason: str) -> None:
    if harmful := listed(map(str, steps)):
        raise GpunodeError(f"apt would {harmful}, {reason}")


def _is_replaceable(name: str, plan: Plan) -> bool:
    return names.is_driver(name) or (names.is_toolkit(name) and names.TOOLKIT[0] in plan.members)


def _is_user(process: Process) -> bool:
    if not any(path.startswith("/dev/nvidia") for path in process.open_files().values()):
        return False
    return process.name not in NVIDIA_DAEMONS and OWN_WORKER not in process.read("cmdline")
