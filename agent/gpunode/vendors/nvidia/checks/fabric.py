"""Checks the NVSwitch fabric, and Fabric Manager, which sets it up."""

import re
import shlex
from collections.abc import Iterator, Sequence

from gpunode.host import boot, dropins, modules, programs, systemd
from gpunode.host.os_release import read_os_release
from gpunode.host.tuning.boot_modules import is_listed
from gpunode.model import CheckOptions, Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.checks import reboot_warning
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.install import switch_modules
from gpunode.vendors.nvidia.install.needs import DriverNeeds, read_driver_needs
from gpunode.vendors.nvidia.install.services import FABRIC_MANAGER as UNIT
from gpunode.vendors.nvidia.mig import store
from gpunode.vendors.nvidia.nvml import report
from gpunode.vendors.nvidia.nvml.report import GpuReport, NvmlReport

PROGRAM = "nv-fabricmanager"
WHY = "Without the fabric, CUDA fails with error 802 while nvidia-smi looks fine."
RESTART = f"systemctl restart {UNIT}  # `journalctl -u {UNIT}` says why it stopped"
# This is not `gpunode kernel configure`, which would drop the options of its last run.
LIST_FOR_BOOT = (
    f"printf '%s\\n' {' '.join(switch_modules.MODULES)} >>/etc/modules-load.d/nvswitch.conf"
)
INSTALL_KERNEL = "Install a kernel with InfiniBand support, then drain the node and reboot."
CHECK_SWITCH_TRAYS = (
    "Check the NMX Controller with `nv show cluster apps running` on the rack's NVLink switch "
    "trays, and that these GPUs are in an NVLink partition. If the switches came up after this "
    "host did, drain and reboot it."
)
CHECK_HYPERVISOR = (
    "In a virtual machine, check Fabric Manager on the hypervisor or its service VM. On bare "
    "metal, check that `lspci` lists the NVSwitches or their ConnectX bridge, and run the doctor "
    "as root."
)


def examine_manager(root: Root, options: CheckOptions) -> Iterator[Fact | Problem]:
    """Checks that Fabric Manager, if needed, is installed, matches the driver and runs."""
    needs = read_driver_needs(root)
    if not needs.fabric_manager:
        return
    driver = kernel.module_version(root)
    install = f"gpunode driver install --version {driver or 'VERSION'} --fabric-manager yes"
    if not programs.find(root, PROGRAM):
        location = (
            listed(switch.address for switch in kernel.find_switches(root)) or "a ConnectX card"
        )
        seen = f"there are NVSwitches at {location}, and Fabric Manager is not installed"
        yield Problem(problem_ids.FABRIC_MANAGER_ABSENT, Severity.FAULT, seen, install, why=WHY)
        return

    output = programs.run(root, PROGRAM, "--version", timeout=options.timeout, check=False).stdout
    version = next(iter(re.findall(r"\d+\.[\d.]*\d", output)), None)
    yield Fact(Stage.FABRIC, f"Fabric Manager {version or 'of unknown version'}")
    state = _unit_property(root, "ActiveState") or "active"
    if version and driver and version != driver:
        seen = f"Fabric Manager is {version}, and the driver is {driver}"
        yield Problem(problem_ids.FABRIC_MANAGER_MISMATCH, Severity.FAULT, seen, install, why=WHY)
    elif driver and state != "active":
        cause, fix = _restart_advice(root, needs)
        seen = f"{UNIT} is {state}{cause}"
        yield Problem(problem_ids.FABRIC_MANAGER_DOWN, Severity.FAULT, seen, fix, why=WHY)


def _unit_property(root: Root, name: str) -> str | None:
    """Returns a property of Fabric Manager's unit, or None if the host has no systemd to ask."""
    unit = systemd.properties(root, UNIT, name)
    return unit.get(name, "masked or missing") if systemd.has_systemd(root) else None


def examine_state(root: Root, nvml: NvmlReport) -> Iterator[Fact | Problem]:
    """Checks the fabric state that the GPUs report, which is authoritative from Hopper on."""
    members = [gpu for gpu in nvml.gpus if gpu.telemetry.fabric_state]
    outside = [
        gpu
        for gpu in members
        if report.awaits_fabric(gpu.telemetry.fabric_state, gpu.telemetry.fabric_status)
    ]
    if outside:
        cause, fix = _mig_advice(root, outside) or _joining_advice(root, nvml.driver_version)
        indexes = [str(gpu.index) for gpu in outside]
        seen = f"GPU {listed(indexes, 16)} did not join the fabric{cause}"
        yield Problem(problem_ids.FABRIC_NOT_READY, Severity.FAULT, seen, fix, why=WHY)
    elif members:
        yield Fact(Stage.FABRIC, "every GPU has joined")


def examine_next_boot(root: Root, release: str) -> Iterator[Problem]:
    """Yields what would keep an installed Fabric Manager from starting under this kernel."""
    needs = read_driver_needs(root)
    if not needs.fabric_manager or not programs.find(root, PROGRAM):
        return
    if (state := _unit_property(root, "UnitFileState")) in ("disabled", "masked or missing"):
        fix = f"systemctl unmask {UNIT}; systemctl enable {UNIT}"
        yield reboot_warning(problem_ids.REBOOT_FABRIC_DISABLED, f"{UNIT} is {state}", fix)
    if not needs.subnet_manager:
        return
    if absent := switch_modules.missing_from_kernel(root, release):
        seen = f"kernel {release} has no {listed(absent)}, which Fabric Manager needs"
        fix = _package_command(root, release) or INSTALL_KERNEL
        yield reboot_warning(problem_ids.REBOOT_FABRIC_MODULES_MISSING, seen, fix)
    elif not _is_mad_module_loaded_at_boot(root, release):
        seen = f"nothing loads {switch_modules.MAD_MODULE} at boot, and Fabric Manager needs it"
        yield reboot_warning(problem_ids.REBOOT_FABRIC_MODULES_UNLISTED, seen, LIST_FOR_BOOT)


def _mig_advice(root: Root, outside: Sequence[GpuReport]) -> tuple[str, str] | None:
    """Returns a clause and the fix if MIG devices keep all of these GPUs out of the fabric."""
    if not all(
        report.is_fabric_blocked_by_mig(gpu.telemetry.fabric_state, bool(gpu.structure.mig_devices))
        for gpu in outside
    ):
        return None
    stored = store.load_or_empty(root)
    is_stored = all(gpu.identity and gpu.identity.pci_address in stored for gpu in outside)
    keep = "" if is_stored else "gpunode mig keep && "
    fix = f"{keep}gpunode mig apply  # creates the MIG devices again once the GPUs have joined"
    return " before MIG devices were created, which keep a GPU out", fix


def _joining_advice(root: Root, driver_version: str | None) -> tuple[str, str]:
    """Returns a clause on why GPUs are outside the fabric, which may be empty, and the fix."""
    needs = read_driver_needs(root)
    if needs.is_grace_blackwell:
        return ", which the rack's NVLink switch trays manage", CHECK_SWITCH_TRAYS
    if not needs.fabric_manager:
        return ", and this host shows no NVSwitch to manage", CHECK_HYPERVISOR
    if not programs.find(root, PROGRAM):
        install = f"gpunode driver install --version {driver_version} --fabric-manager yes"
        return ", and Fabric Manager is not installed", install
    return _restart_advice(root, needs)


def _restart_advice(root: Root, needs: DriverNeeds) -> tuple[str, str]:
    """Returns a clause on what Fabric Manager lacks, which may be empty, and how to start it."""
    unloaded = switch_modules.unloaded(root) if needs.subnet_manager else []
    if not unloaded:
        return "", RESTART
    cause = f", and Fabric Manager lacks the modules {listed(unloaded)}"
    fix = f"modprobe --all {' '.join(unloaded)} && {LIST_FOR_BOOT} && {RESTART}"
    release = boot.running_kernel(root)
    if set(unloaded).isdisjoint(switch_modules.missing_from_kernel(root, release)):
        return cause, fix
    install = _package_command(root, release)
    cause += f", which are not installed for kernel {release}"
    return cause, f"{install} && {fix}" if install else INSTALL_KERNEL


def _package_command(root: Root, release: str) -> str | None:
    """Returns the command that adds the modules to a kernel. Only Ubuntu has such a package."""
    package = shlex.quote(switch_modules.PACKAGE_PREFIX + release)
    return f"apt install {package}" if read_os_release(root).id == "ubuntu" else None


def _is_mad_module_loaded_at_boot(root: Root, release: str) -> bool:
    """Returns whether ib_umad is built in, or is loaded by systemd, rdma-core or NVIDIA's OFED."""
    name = switch_modules.MAD_MODULE
    rdma_core = (f"/etc/rdma/modules/{kind}.conf" for kind in ("rdma", "infiniband"))
    lists = (*dropins.files(root, "modules-load.d"), "/etc/modules", *rdma_core)
    ofed = root.read("/etc/infiniband/openib.conf")
    return (
        modules.is_built_in(root, release, name)
        or any(is_listed(root, file, name) for file in lists)
        or (ofed is not None and not re.search(r"^(ONBOOT|UMAD_LOAD)=\W?no", ofed, re.M))
    )
