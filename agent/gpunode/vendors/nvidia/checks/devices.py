"""Checks NVIDIA's device nodes in /dev, and the containers' access to them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gpunode.host import devices
from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.util.text import counted, listed
from gpunode.vendors.checks import examine_access
from gpunode.vendors.nvidia import kernel, problems, processes

PREPARE = "gpunode prepare"
GPU_NODE = re.compile(r"/dev/nvidia\d+")
OPEN_NODES_FIX = (
    "Set NVreg_DeviceFileMode=0666, or a group with NVreg_DeviceFileGID, in /etc/modprobe.d."
)


def examine(root: Root) -> Iterator[Fact | Problem]:
    """Checks that the device nodes exist, have their symlinks, and can be opened by pods."""
    if not kernel.is_loaded(root):
        return
    missing = sorted(kernel.missing_nodes(root, ()) & set(kernel.ESSENTIAL_NODES))
    if lacking := _gpus_without_node(root):
        missing.append(f"those of {counted(lacking, 'GPU')}")
    if missing:
        problem = problems.nodes_missing(missing)
        cause = "" if kernel.is_uvm_loaded(root) else f"; {kernel.UVM_MODULE} is not loaded"
        why = "CUDA needs all of them, even where nvidia-smi works without UVM."
        yield replace(problem, seen=problem.seen + cause, fix=PREPARE, why=why)
    else:
        yield Fact(Stage.DEVICES, "GPU and UVM nodes are in place")

    nodes = kernel.existing_nodes(root)
    if unlinked := [
        path for path, number in nodes.items() if not devices.has_symlink(root, number)
    ]:
        seen = f"/dev/char has no symlink to {listed(unlinked, 4)}"
        why = "`systemctl daemon-reload` then takes the GPUs from running containers."
        yield Problem(problem_ids.DEVICES_UNLINKED, Severity.WARNING, seen, PREPARE, why=why)
    needed = [path for path in nodes if path in kernel.ESSENTIAL_NODES or GPU_NODE.fullmatch(path)]
    yield from examine_access(root, needed, "GPU", problem_ids.DEVICES_GPU_GROUP, OPEN_NODES_FIX)


def examine_containers(root: Root) -> Iterator[Problem]:
    """Yields a warning if a running container would lose its GPU when systemd reloads."""
    if hazard := processes.reload_hazard(root):
        yield Problem(
            problem_ids.DEVICES_RELOAD_UNSAFE,
            Severity.WARNING,
            seen=hazard,
            fix="kubectl drain NODE --ignore-daemonsets  # gpunode's own allocations are safe",
            why="Installing or removing any package with a unit causes one, gpunode's included.",
        )


def are_ready_for_nvml(root: Root) -> bool:
    """Returns whether the module is loaded and the device nodes that NVML needs exist.

    Otherwise NVML, as root, would load the module or create the nodes itself, and the doctor and
    the support bundle must change nothing.
    """
    has_module = kernel.is_loaded(root) or not root.exists("/sys/module")
    has_control_node = root.exists(kernel.CONTROL_NODE)
    is_stale = kernel.CONTROL_NODE in kernel.missing_nodes(root, ())
    return has_module and has_control_node and not is_stale and not _gpus_without_node(root)


def _gpus_without_node(root: Root) -> int:
    # The nodes are only counted, since asking the driver which GPU has which node can hang.
    nodes = [path for path in kernel.existing_nodes(root) if GPU_NODE.fullmatch(path)]
    return max(0, len(root.names(f"{kernel.PROC}/gpus") or ()) - len(nodes))
