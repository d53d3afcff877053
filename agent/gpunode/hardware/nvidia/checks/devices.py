"""The nodes in /dev."""

import re
from collections.abc import Iterator

from gpunode.base.root import Root
from gpunode.base.text import counted, listed
from gpunode.hardware.access import examine_access
from gpunode.hardware.nvidia import kernel, users
from gpunode.host import devices
from gpunode.model import Fact, Finding, Link, Severity

PREPARE = "gpunode prepare"
GPU_NODE = re.compile(r"/dev/nvidia\d+")
OPEN_NODES = (
    "Set NVreg_DeviceFileMode=0666, or a group with NVreg_DeviceFileGID, in /etc/modprobe.d."
)


def examine(root: Root) -> Iterator[Fact | Finding]:
    if not kernel.is_loaded(root):
        return
    missing = sorted(kernel.missing_nodes(root, ()) & set(kernel.ESSENTIAL_NODES))
    if lacking := _gpus_without_node(root):
        missing.append(f"those of {counted(lacking, 'GPU')}")
    if missing:
        seen = f"device nodes are missing or stale: {', '.join(missing)}"
        seen += "" if kernel.is_uvm_loaded(root) else f"; {kernel.UVM_MODULE} is not loaded"
        why = "CUDA needs them all, even where nvidia-smi works without UVM."
        yield Finding("devices.missing", Link.DEVICES, Severity.FAULT, seen, why, PREPARE)
    else:
        yield Fact(Link.DEVICES, "GPU and UVM nodes are in place")

    nodes = kernel.existing_nodes(root)
    if unlinked := [path for path, number in nodes.items() if not devices.has_link(root, number)]:
        seen = f"/dev/char has no link to {listed(unlinked, 4)}"
        why = "`systemctl daemon-reload` then takes the GPUs from running containers."
        yield Finding("devices.unlinked", Link.DEVICES, Severity.WARNING, seen, why, PREPARE)
    needed = [path for path in nodes if path in kernel.ESSENTIAL_NODES or GPU_NODE.fullmatch(path)]
    yield from examine_access(root, needed, "GPU", "devices.gpu_group", OPEN_NODES)


def examine_containers(root: Root) -> Iterator[Finding]:
    if hazard := users.reload_hazard(root):
        yield Finding(
            "devices.reload_unsafe",
            Link.DEVICES,
            Severity.WARNING,
            hazard,
            "Installing or removing any package with a unit causes one, gpunode's included.",
            "kubectl drain NODE --ignore-daemonsets  # pods that gpunode serves are not exposed",
        )


def suffice_for_nvml(root: Root) -> bool:
    """Otherwise NVML would load the module or make the nodes itself, and the doctor only reads."""
    has_module = kernel.is_loaded(root) or not root.exists("/sys/module")
    has_control_node = root.exists(kernel.CONTROL_NODE)
    is_stale = kernel.CONTROL_NODE in kernel.missing_nodes(root, ())
    return has_module and has_control_node and not is_stale and not _gpus_without_node(root)


def _gpus_without_node(root: Root) -> int:
    # By count, since asking which node is whose can hang.
    nodes = [path for path in kernel.existing_nodes(root) if GPU_NODE.fullmatch(path)]
    return max(0, len(root.names(f"{kernel.PROC}/gpus") or ()) - len(nodes))
