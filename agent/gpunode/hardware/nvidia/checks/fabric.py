"""The NVSwitch fabric, and Fabric Manager, which sets it up."""

import re
from collections.abc import Iterator

from gpunode.base.root import Root
from gpunode.base.text import listed
from gpunode.hardware.nvidia import kernel, report
from gpunode.hardware.nvidia.install.needs import read_needs
from gpunode.hardware.nvidia.install.services import FABRIC_MANAGER as UNIT
from gpunode.hardware.nvidia.report import Report
from gpunode.host import modules, programs, units
from gpunode.model import Fact, Finding, Inquiry, Link, Severity

PROGRAM = "nv-fabricmanager"
# From NVLink 5 the switches are off the PCI bus, and are managed through InfiniBand.
SWITCH_ACCESS_MODULES = ("mlx5_ib", "ib_umad")
WHY = "Without the fabric, CUDA fails with error 802 while nvidia-smi looks fine."
RESTART = f"systemctl restart {UNIT}  # `journalctl -u {UNIT}` says why it stopped"


def examine_manager(root: Root, inquiry: Inquiry) -> Iterator[Fact | Finding]:
    if not read_needs(root).fabric_manager:
        return
    driver = kernel.module_version(root)
    install = f"gpunode driver install --version {driver or 'VERSION'} --fabric-manager yes"
    if not programs.find(root, PROGRAM):
        places = (
            listed(switch.address for switch in kernel.find_switches(root)) or "a ConnectX card"
        )
        seen = f"there are NVSwitches at {places}, and Fabric Manager is not installed"
        yield Finding("fabric.manager_absent", Link.FABRIC, Severity.FAULT, seen, WHY, install)
        return

    said = programs.run(root, PROGRAM, "--version", timeout=inquiry.patience, check=False).stdout
    version = next(iter(re.findall(r"\d+\.[\d.]*\d", said)), None)
    yield Fact(Link.FABRIC, f"Fabric Manager {version or 'of unknown version'}")
    state = unit_state(root, "ActiveState") or "active"
    if version and driver and version != driver:
        seen = f"Fabric Manager is {version}, and the driver is {driver}"
        yield Finding("fabric.manager_mismatch", Link.FABRIC, Severity.FAULT, seen, WHY, install)
    elif driver and state != "active":
        seen = f"{UNIT} is {state}"
        yield Finding("fabric.manager_down", Link.FABRIC, Severity.FAULT, seen, WHY, RESTART)


def unit_state(root: Root, name: str) -> str | None:
    """None where there is no systemd to ask."""
    unit = units.properties(root, UNIT, name)
    return unit.get(name, "masked or missing") if units.has_systemd(root) else None


def examine_state(root: Root, nvml: Report) -> Iterator[Fact | Finding]:
    """What the GPUs themselves say, which from Hopper on is the last word."""
    members = [gpu for gpu in nvml.gpus if gpu.telemetry.fabric_state]
    outside = [
        str(gpu.index)
        for gpu in members
        if gpu.telemetry.fabric_state != report.FABRIC_COMPLETED or gpu.telemetry.fabric_status
    ]
    if outside:
        seen, fix = f"GPU {listed(outside, 16)} did not join the fabric", RESTART
        unloaded = [name for name in SWITCH_ACCESS_MODULES if not modules.is_loaded(root, name)]
        if not programs.find(root, PROGRAM):
            seen += ", and Fabric Manager is not installed"
            fix = f"gpunode driver install --version {nvml.driver_version} --fabric-manager yes"
        elif unloaded and not kernel.find_switches(root):
            seen += f", and Fabric Manager lacks the modules {listed(unloaded)}"
            fix = f"modprobe --all {' '.join(unloaded)} && {RESTART}"
        yield Finding("fabric.not_ready", Link.FABRIC, Severity.FAULT, seen, WHY, fix)
    elif members:
        yield Fact(Link.FABRIC, "every GPU has joined")
