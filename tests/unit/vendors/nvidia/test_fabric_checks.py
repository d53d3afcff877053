"""The doctor's advice on hosts whose NVSwitches are not on the PCI bus."""

import subprocess

import pytest

from gpunode.vendors.nvidia.checks import fabric
from gpunode.vendors.nvidia.mig import store
from gpunode.vendors.nvidia.mig.state import GpuLayout
from gpunode.vendors.nvidia.nvml.report import (
    FABRIC_IN_PROGRESS,
    GpuReport,
    Identity,
    MigDevice,
    NvmlReport,
    Structure,
    Telemetry,
)
from helpers.host import B200, H100, KERNEL, NEWER_KERNEL

DRIVER = "580.95.05"
GB200, GB300 = 0x2941, 0x31C2
MODULES = ("mlx5_ib", "ib_umad")
WAITING = GpuReport(0, telemetry=Telemetry(fabric_state=FABRIC_IN_PROGRESS))
DIVIDED_TOO_EARLY = GpuReport(
    1,
    Identity("GPU-1", "0000:18:00.0"),
    WAITING.telemetry,
    structure=Structure(mig_mode=True, mig_devices=(MigDevice("MIG-1", 0, 1, 7, 7, 81920),)),
)
SYSTEMCTL = """[ "$1" = restart ] && [ -d sys/module/ib_umad ] && echo active >fabric-state
read -r state <fabric-state
printf '%s\\n' LoadState=loaded UnitFileState=enabled "ActiveState=$state"
"""


@pytest.fixture
def host(scratch_host):
    """An HGX B200 host on which Fabric Manager has failed."""
    host = scratch_host
    host.add_card(0x18, B200)
    host.add_card(0x05, vendor=0x15B3, pci_class=0x020700)
    host.write("/sys/bus/pci/devices/0000:05:00.0/vpd", b"\x82\x0aSMDL=SW_MNG")
    host.install_library(DRIVER)
    host.install_module(version=DRIVER, license="Dual MIT/GPL")
    host.load_module(DRIVER, "NVIDIA UNIX Open Kernel Module for x86_64")
    host.write("/run/systemd/system/.booted", "")
    host.write("/etc/modules-load.d/other.conf", "# ib_umad\noverlay\n")
    host.write("/fabric-state", "failed\n")
    host.script("nv-fabricmanager", f"echo Fabric Manager version is : {DRIVER}")
    host.script("systemctl", SYSTEMCTL)
    host.script("modprobe", 'shift; for name; do /bin/mkdir "sys/module/$name"; done')
    return host


def findings(host):
    found = host.driver_findings()
    return {name: found[name] for name in found.keys() - {"devices.missing"}}


def not_ready(host, *gpus):
    [finding] = fabric.examine_state(host.root, NvmlReport(DRIVER, gpus=gpus or (WAITING,)))
    return finding


def install_modules(host, release=KERNEL):
    for name in MODULES:
        host.install_module(release, name)


def run_fabric_manager(host):
    install_modules(host)
    for name in MODULES:
        host.write(f"/sys/module/{name}/refcnt", 0)
    host.write("/fabric-state", "active\n")


def follow(host, advice):
    """Run the advice with only the scratch host's programs and files."""
    command = advice.replace("/etc/", f"{host.root.path('/etc')}/")
    environment = {"PATH": str(host.root.path("/usr/bin"))}
    subprocess.run(["/bin/sh", "-c", command], env=environment, check=True, timeout=30)


def test_following_the_advice_fixes_this_boot_and_the_next(host):
    install_modules(host)
    found = findings(host)
    assert found.keys() == {"fabric.manager_down", "reboot.fabric_modules_unlisted"}
    assert "mlx5_ib, ib_umad" in found["fabric.manager_down"].seen
    assert not_ready(host).fix == found["fabric.manager_down"].fix

    follow(host, found["fabric.manager_down"].fix)

    assert findings(host) == {}


def test_modules_that_were_loaded_by_hand_are_a_warning_for_the_next_boot(host):
    run_fabric_manager(host)
    [finding] = findings(host).values()
    assert finding.id == "reboot.fabric_modules_unlisted"

    follow(host, finding.fix)

    assert findings(host) == {}


@pytest.mark.parametrize(
    ("file", "text", "is_loaded_at_boot"),
    [
        ("/etc/modules", "ib_umad\n", True),
        ("/usr/lib/modules-load.d/site.conf", " ib-umad \n", True),
        ("/etc/rdma/modules/infiniband.conf", "ib_ipoib\nib_umad\n", True),
        ("/etc/rdma/modules/infiniband.conf", "ib_ipoib\n# ib_umad\n", False),
        ("/etc/infiniband/openib.conf", "ONBOOT=yes\nUMAD_LOAD=yes\n", True),
        ("/etc/infiniband/openib.conf", "ONBOOT=yes\nUMAD_LOAD=no\n", False),
    ],
)
def test_other_software_may_load_the_modules_at_boot(host, file, text, is_loaded_at_boot):
    run_fabric_manager(host)
    host.write(file, text)

    assert (findings(host) == {}) == is_loaded_at_boot


@pytest.mark.parametrize(
    ("system", "advice"),
    [("ubuntu", f"apt install linux-modules-extra-{KERNEL} && "), ("debian", "Install a kernel")],
)
def test_a_kernel_without_the_modules_is_told_where_to_get_them(host, system, advice):
    host.write("/etc/os-release", f"ID={system}\n")

    assert findings(host)["fabric.manager_down"].fix.startswith(advice)


def test_the_next_kernel_may_lack_the_modules(host):
    run_fabric_manager(host)
    host.write("/etc/os-release", "ID=ubuntu\n")
    host.write("/etc/modules", "ib_umad\n")
    host.install_module(NEWER_KERNEL, version=DRIVER, license="Dual MIT/GPL")
    [finding] = findings(host).values()
    assert finding.id == "reboot.fabric_modules_missing"
    assert finding.fix == f"apt install linux-modules-extra-{NEWER_KERNEL}"

    host.write(f"/lib/modules/{NEWER_KERNEL}/modules.builtin", "a/mlx5_ib.ko\na/ib_umad.ko\n")
    assert findings(host) == {}


@pytest.mark.parametrize("device", [GB200, GB300])
@pytest.mark.parametrize("has_fabric_manager", [True, False])
def test_grace_blackwell_is_sent_to_the_switch_trays(host, device, has_fabric_manager):
    host.add_card(0x18, device)
    if not has_fabric_manager:
        host.root.path("/usr/bin/nv-fabricmanager").unlink()

    finding = not_ready(host)

    assert finding.id == "fabric.not_ready"
    assert "NMX Controller" in finding.fix
    assert not [word for word in ("install", "systemctl", "modprobe") if word in finding.fix]
    assert findings(host) == {}


def test_fabric_manager_is_advised_only_where_the_host_has_the_switches(scratch_host):
    scratch_host.add_card(0x18, H100)
    assert "hypervisor" in not_ready(scratch_host).fix

    scratch_host.add_card(0x05, device=0x22A3, pci_class=0x068000)
    assert not_ready(scratch_host).fix.endswith(f"--version {DRIVER} --fabric-manager yes")


def test_a_gpu_that_was_partitioned_too_early_needs_its_mig_devices_again(host):
    finding = not_ready(host, DIVIDED_TOO_EARLY)
    assert "MIG devices" in finding.seen
    assert finding.fix.startswith("gpunode mig keep && gpunode mig apply")

    store.save(host.root, {"0000:18:00.0": GpuLayout(True, {"7g.80gb": 1})})
    assert not_ready(host, DIVIDED_TOO_EARLY).fix.startswith("gpunode mig apply")


def test_the_fabric_is_fixed_first_while_a_gpu_without_mig_devices_is_outside_too(host):
    install_modules(host)

    assert "systemctl restart" in not_ready(host, WAITING, DIVIDED_TOO_EARLY).fix
