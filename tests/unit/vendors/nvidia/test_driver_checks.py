"""The doctor on a driver's files and the kernel's view of it, read with the real modinfo."""

import os

import pytest

from gpunode.host.modules import SECURE_BOOT
from gpunode.model import Severity
from helpers.host import B200, DRIVER, H100, KERNEL, NEWER_KERNEL, V100

OPEN_BANNER = "NVIDIA UNIX Open Kernel Module for x86_64"
KEYS = "0a1b I------ 1 perm 1f010000 0 0 asymmetri {}: 4f2c: X509.rsa 4f2c []"
# These hosts have no /dev. test_doctor.py has the device nodes, on a simulated driver.
NO_NODES = {"devices.missing"}


@pytest.fixture
def host(scratch_host):
    scratch_host.add_card(0x18)
    scratch_host.install_library()
    return scratch_host


@pytest.fixture
def working(host):
    host.install_module()
    host.load_module()
    return host


def ids(host, **expectations):
    return host.driver_findings(**expectations).keys() - NO_NODES


def test_a_working_driver_has_no_problem_and_is_left_as_it_was(working):
    before = working.files()

    assert ids(working, minimum_driver_version="550.90") == set()
    assert working.files() == before


def test_a_host_whose_cards_are_all_passed_through_needs_no_driver(scratch_host):
    scratch_host.add_card(0x18, driver="vfio-pci")

    assert scratch_host.driver_findings() == {}


@pytest.mark.parametrize(
    "name", ["nvidia", "nvidia-current", "nvidia-current-open", "nvidia-tesla-470"]
)
def test_an_installed_module_only_needs_loading(host, name):
    host.install_module(name=name)

    [finding] = host.driver_findings().values()

    assert (finding.id, finding.fix) == ("driver.module_unloaded", "gpunode prepare")
    assert f"{name}.ko ({DRIVER})" in finding.seen


def test_a_missing_module_names_the_kernel_that_has_one(host):
    host.install_module("6.1.0-8-amd64")

    assert "though 6.1.0-8-amd64 has" in host.driver_findings()["driver.module_missing"].seen


def test_a_dkms_module_lacks_first_its_headers_and_then_its_build(host):
    host.write(f"/usr/src/nvidia-current-{DRIVER}/dkms.conf", "")
    host.link(f"/lib/modules/{KERNEL}/build", "/usr/src/linux-headers")
    assert (
        f"apt install linux-headers-{KERNEL}"
        in host.driver_findings()["driver.headers_missing"].fix
    )

    host.write("/usr/src/linux-headers/Makefile", "")
    assert host.driver_findings()["driver.dkms_unbuilt"].fix == f"dkms autoinstall -k {KERNEL}"


def test_a_module_built_for_another_kernel(host):
    host.install_module(vermagic="5.10.0-1-amd64 SMP")

    assert "built for kernel 5.10.0-1-amd64" in host.driver_findings()["driver.module_foreign"].seen


@pytest.mark.parametrize(
    ("file", "text", "is_disabled"),
    [
        ("/etc/modprobe.d/off.conf", "install nvidia /bin/false\r\n", True),
        ("/lib/modprobe.d/off.conf", "alias nvidia off", True),
        ("/proc/cmdline", "quiet module_blacklist=nouveau,nvidia ro", True),
        ("/proc/cmdline", "module_blacklist=nvidiafb", False),
        ("/etc/modprobe.d/off.conf", "# alias nvidia off\nalias nvidia-drm off", False),
        ("/etc/modprobe.d/nvidia.conf", "install nvidia modprobe -i nvidia-current", False),
    ],
)
def test_a_module_that_is_disabled_is_reported(host, file, text, is_disabled):
    host.install_module()
    host.write(file, text)

    assert ("driver.module_disabled" in ids(host)) == is_disabled


def test_nouveau_is_told_apart_from_a_blacklist_that_has_not_taken_effect(host):
    host.install_module()
    host.add_card(0x2A, driver="nouveau")
    finding = host.driver_findings()["driver.nouveau"]
    assert finding.seen == "nouveau is bound to 0000:2a:00.0"
    assert finding.fix.startswith("echo 'blacklist nouveau'")

    host.write("/etc/modprobe.d/site.conf", "blacklist nouveau\n")
    finding = host.driver_findings()["driver.nouveau"]
    assert "/etc/modprobe.d/site.conf" in finding.seen
    assert finding.fix.startswith("update-initramfs")
    assert ids(host) == {"driver.nouveau"}


@pytest.mark.parametrize(
    ("files", "is_enforced"),
    [
        ({SECURE_BOOT: b"\x06\0\0\0\x01"}, True),
        ({SECURE_BOOT: b"\x06\0\0\0\0"}, False),
        ({"/sys/kernel/security/lockdown": "none [integrity] confidentiality"}, True),
        ({SECURE_BOOT: b"\x06\0\0\0\x01", "/sys/kernel/security/lockdown": "[none] x"}, False),
        ({"/sys/module/module/parameters/sig_enforce": "Y"}, True),
    ],
)
def test_an_unsigned_module_matters_only_where_signatures_are_enforced(host, files, is_enforced):
    host.install_module()
    for name, content in files.items():
        host.write(name, content)

    assert ({"driver.unsigned", "reboot.unsigned"} == ids(host)) == is_enforced


def test_a_signed_module_needs_its_key_enrolled(host):
    host.write(SECURE_BOOT, b"\x06\0\0\0\x01")
    host.install_module(signer="DKMS module signing key")
    host.write("/proc/keys", KEYS.format("Debian Secure Boot CA"))
    finding = host.driver_findings()["driver.key_not_enrolled"]
    assert "(DKMS module signing key)" in finding.seen
    assert finding.fix.startswith("mokutil --import /var/lib/dkms/mok.pub")

    host.write("/proc/keys", KEYS.format("DKMS module signing key"))
    assert ids(host) == {"driver.module_unloaded"}


@pytest.mark.parametrize(
    ("device", "is_open", "version", "kind"),
    [
        (V100, True, DRIVER, "wrong_flavour"),
        (V100, False, DRIVER, None),
        (V100, False, "590.48.01", "branch_too_new"),
        (B200, False, "580.95.05", "wrong_flavour"),
        (B200, True, DRIVER, "branch_too_old"),
        (B200, True, "580.95.05", None),
        (H100, True, DRIVER, None),
    ],
)
def test_a_module_that_cannot_run_the_gpu(host, device, is_open, version, kind):
    host.add_card(0x18, device)
    host.install_library(version)
    host.install_module(version=version, license="Dual MIT/GPL" if is_open else "NVIDIA")
    host.load_module(version, *[OPEN_BANNER] * is_open)

    assert ids(host) == ({f"driver.{kind}", f"reboot.{kind}"} if kind else set())


def test_the_minimum_is_compared_by_number_and_also_before_loading(host):
    host.install_module()

    assert "driver.too_old" not in ids(host, minimum_driver_version="550.90")
    assert "driver.too_old" in ids(host, minimum_driver_version="550.1000")


def test_an_upgrade_under_the_loaded_module_asks_for_a_reboot_that_will_work(working):
    working.load_module("550.90.07")

    assert ids(working) == {"driver.mismatch"}
    seen = working.driver_findings()["driver.mismatch"].seen
    assert "550.90.07" in seen
    assert f"libnvidia-ml.so.{DRIVER}" in seen


def test_the_library_is_the_one_in_the_loaders_cache(working):
    working.write("/opt/nvidia/libnvidia-ml.so.535.1", "")
    working.link("/opt/nvidia/libnvidia-ml.so.1", "libnvidia-ml.so.535.1")
    working.write("/etc/ld.so.cache", b"\xff\0/lib/libc.so.6\0/opt/nvidia/libnvidia-ml.so.1\0")

    assert ids(working) == {"driver.mismatch", "reboot.mismatch"}


def test_a_missing_library(scratch_host):
    scratch_host.add_card(0x18)
    scratch_host.install_module()
    scratch_host.load_module()

    assert ids(scratch_host) == {"driver.library_missing"}


def test_a_new_kernel_without_the_module_is_a_warning_while_the_gpus_still_work(working):
    working.install_kernel(NEWER_KERNEL)

    finding = working.driver_findings()["reboot.module_missing"]

    assert ids(working) == {"reboot.module_missing"}
    assert finding.severity is Severity.WARNING
    assert finding.seen.startswith(f"kernel {NEWER_KERNEL} has no nvidia module")


GRUB_MENU = f"""
if [ "${{next_entry}}" ] ; then
   set default="${{next_entry}}"
else
   set default="DEFAULT"
fi
function load_video {{
  insmod all_video
}}
menuentry 'Debian' --class os $menuentry_id_option 'simple' {{
	linux	/boot/vmlinuz-{NEWER_KERNEL} root=UUID=1 ro
}}
submenu 'Advanced options' $menuentry_id_option 'advanced' {{
	menuentry 'Debian, new' $menuentry_id_option 'new' {{
		linux	/boot/vmlinuz-{NEWER_KERNEL} ro
	}}
	menuentry 'Debian, old' $menuentry_id_option 'old' {{
		linux	/vmlinuz-{KERNEL} ro
	}}
}}
"""


@pytest.mark.parametrize(
    ("default", "environment", "survives"),
    [
        ("0", "", False),
        ("1>1", "", True),
        ("Advanced options>Debian, old", "", True),
        ("${saved_entry}", "saved_entry=advanced>old", True),
        ("${saved_entry}", "saved_entry=advanced>removed", False),
        ("1>1", "next_entry=simple", False),
        ("0", "next_entry=\nsaved_entry=1>1", False),
    ],
)
def test_the_next_kernel_is_the_one_that_grub_will_choose(working, default, environment, survives):
    working.install_kernel(NEWER_KERNEL)
    working.write("/boot/grub/grub.cfg", GRUB_MENU.replace("DEFAULT", default))
    working.write("/boot/grub/grubenv", f"# GRUB Environment Block\n{environment}\n####")

    assert ids(working) == (set() if survives else {"reboot.module_missing"})


def test_the_next_kernel_may_have_a_stale_module_or_nouveau_not_blacklisted(working):
    working.install_module(NEWER_KERNEL, version="550.90.07")
    working.install_module(NEWER_KERNEL, name="nouveau")

    assert ids(working) == {"reboot.mismatch", "reboot.nouveau"}


@pytest.mark.parametrize(
    ("version", "active", "enabled", "expected"),
    [
        (None, "", "", {"fabric.manager_absent"}),
        ("550.90.07", "failed", "enabled", {"fabric.manager_mismatch"}),
        (DRIVER, "failed", "enabled", {"fabric.manager_down"}),
        (DRIVER, "active", "disabled", {"reboot.fabric_disabled"}),
        (DRIVER, "active", "enabled", set()),
    ],
)
def test_fabric_manager_on_a_host_with_switches(working, version, active, enabled, expected):
    if version:
        working.script("nv-fabricmanager", f"echo Fabric Manager version is : {version}")
    working.write("/run/systemd/system/.booted", "")
    shown = f"LoadState=loaded ActiveState={active} UnitFileState={enabled}"
    working.script("systemctl", f"printf '%s\\n' {shown}")
    assert ids(working) == set()

    working.add_card(0x05, device=0x22A3, pci_class=0x068000)
    assert ids(working) == expected


def test_a_masked_fabric_manager_is_down_also_where_the_switches_are_off_the_bus(host):
    host.add_card(0x18, B200)
    host.add_card(0x05, vendor=0x15B3, pci_class=0x020700)
    host.write("/sys/bus/pci/devices/0000:05:00.0/vpd", b"\x82\x0aSMDL=SW_MNG")
    host.install_library("580.95.05")
    host.install_module(version="580.95.05", license="Dual MIT/GPL")
    host.load_module("580.95.05", OPEN_BANNER)
    host.script("nv-fabricmanager", "echo Fabric Manager version is : 580.95.05")
    host.write("/run/systemd/system/.booted", "")
    host.script("systemctl", "echo LoadState=masked")
    host.write(f"/lib/modules/{KERNEL}/modules.builtin", "kernel/mlx5_ib.ko\nkernel/ib_umad.ko\n")

    assert ids(host) == {"fabric.manager_down", "reboot.fabric_disabled"}


def test_jobs_are_named_only_when_a_reboot_is_due(working):
    working.write("/proc/14/comm", "python3")
    working.link("/proc/14/fd/3", "/dev/nvidia0")
    assert ids(working) == set()

    working.load_module("550.90.07")
    assert "python3 (pid 14)" in working.driver_findings()["reboot.gpus_in_use"].seen


@pytest.mark.skipif(os.geteuid() != 0, reason="mknod needs root")
@pytest.mark.parametrize(
    ("shown", "is_exposed"),
    [
        ("DevicePolicy=strict\nDeviceAllow=/dev/char/1:3 rwm\nDeviceAllow=char-* m", True),
        ("DevicePolicy=strict\nDeviceAllow=/dev/char/120:0 rw\nDeviceAllow=char-* m", False),
        ("DevicePolicy=auto", False),
    ],
)
def test_a_container_whose_gpu_systemd_does_not_know_of(working, shown, is_exposed):
    working.add_container(shown)

    assert ids(working) - {"devices.unlinked"} == (
        {"devices.reload_unsafe"} if is_exposed else set()
    )


def test_a_check_that_fails_is_unchecked_and_affects_no_other(working):
    working.script("nv-fabricmanager", "")
    working.root.path("/usr/bin/modinfo").unlink()
    working.load_module("550.90.07")

    findings = working.driver_findings()

    assert findings.keys() - NO_NODES == {"doctor.failed", "driver.mismatch"}
    assert "modinfo is not installed" in findings["doctor.failed"].seen
