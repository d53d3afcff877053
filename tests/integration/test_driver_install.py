"""`gpunode driver install`, on the real apt and dpkg."""

import shutil

import pytest

from helpers.apt_host import KERNEL, AptHost
from lab.repository import (
    NEW_DRIVER,
    OLD_DRIVER,
    PERSISTENCED,
    Package,
    debian_driver,
    fabric_manager,
    ubuntu_driver,
)

pytestmark = pytest.mark.slow
OLD, NEW = f"{OLD_DRIVER}-1", f"{NEW_DRIVER}-1"
H100, B200, SWITCH = 0x2330, 0x2901, 0x22A3
PINS = "etc/apt/preferences.d/00-gpunode-nvidia.pref"


@pytest.fixture
def host(root):
    return AptHost(root)


def packages_at(version, host):
    return {name for name, installed in host.installed().items() if installed == version}


def test_a_fresh_install_is_one_transaction_and_matches_the_dry_run(host):
    host.add_device("0000:01:00.0", H100)
    host.add_device("0000:07:00.0", SWITCH, 0x068000)
    host.write("etc/apt/apt.conf.d/hook", f'APT::Update::Post-Invoke {{"touch {host.root}/x";}};')
    before = host.files()
    planned = host.install("550", "--toolkit-version", "1.17", "--dry-run").report
    assert host.files() == before

    done = host.install("550", "--toolkit-version", "1.17").report
    assert done == {**planned, "dry_run": False}
    assert (done["changed"], done["reboot_needed"]) == (True, False)
    assert host.read("var/log/apt/history.log").count("Start-Date") == 1
    assert packages_at(NEW, host) >= {
        "nvidia-kernel-dkms",
        "nvidia-fabricmanager-550",
        "nvidia-alternative",
    }
    assert len(packages_at("1.17.8-1", host)) == 4
    assert host.installed()["nvidia-persistenced"] == PERSISTENCED
    assert host.installed().keys() - host.held() == {"dkms", f"linux-headers-{KERNEL}"}
    assert "blacklist nouveau" in host.read("etc/modprobe.d/gpunode-nouveau.conf")
    assert host.read(f"boot/initrd.img-{KERNEL}") == f"-u -k {KERNEL}\n"
    assert not (host.root / "var/lib/gpunode").exists()


def test_a_second_run_changes_nothing_even_if_the_repository_is_newer_or_gone(host):
    host.install("550")
    before = host.files()
    host.publish(*debian_driver("550.200.01"), fabric_manager(NEW_DRIVER))
    assert not host.install("550").report["changed"]
    host.repository.rename(host.root.parent / "away")
    assert not host.install("550").report["changed"]
    assert host.files() == before

    (host.root.parent / "away").rename(host.repository)
    actions = host.install("550", "--fabric-manager", "yes").report["actions"]
    assert actions == [f"install nvidia-fabricmanager-550 {NEW}", "hold nvidia-fabricmanager-550"]


def test_the_apt_hold_and_the_pin_each_prevent_an_upgrade(host):
    host.install(OLD_DRIVER)
    host.apt("apt-get", "update")
    pins, packages = host.read(PINS), host.held()
    host.write(PINS, "")
    assert "\nInst " not in host.apt("apt-get", "--simulate", "dist-upgrade")
    host.apt("apt-mark", "unhold", *packages)
    assert "\nInst libcuda1" in host.apt("apt-get", "--simulate", "dist-upgrade")
    host.write(PINS, pins)
    assert "\nInst " not in host.apt("apt-get", "--simulate", "dist-upgrade")

    assert host.install(OLD_DRIVER).report["actions"] == [f"hold {', '.join(sorted(packages))}"]


def test_all_packages_upgrade_and_downgrade_despite_existing_pins(host):
    host.install(OLD_DRIVER, "--fabric-manager", "yes")
    packages, held = packages_at(OLD, host), host.held()
    competing_pin = f"Package: {' '.join(packages)}\nPin: version {OLD}\nPin-Priority: 1000\n"
    host.write("etc/apt/preferences.d/nvidia-driver-pin", competing_pin)
    for version in (NEW, OLD):
        assert host.install(version).report["changed"]
        assert (packages_at(version, host), host.held()) == (packages, held)


def test_a_new_branch_replaces_packages_named_after_the_old_branch(host):
    host.write("etc/os-release", "ID=ubuntu\n")
    for version in ("550.163.01", "580.95.05"):
        host.publish(*ubuntu_driver(version), fabric_manager(version))
    host.install("550", "--fabric-manager", "yes")
    assert host.install("580", "--fabric-manager", "yes").report["changed"]
    assert host.held() == {
        "libnvidia-compute-580-server",
        "nvidia-dkms-580-server",
        "nvidia-fabricmanager-580",
        "nvidia-headless-580-server",
        "nvidia-utils-580-server",
    }
    assert not [name for name in host.installed() if "550" in name]


def test_a_change_of_flavour_removes_the_other_module_and_needs_a_reboot(host):
    host.install("550")
    host.write("sys/module/nvidia/version", NEW_DRIVER)
    host.write("proc/driver/nvidia/version", f"NVRM version: NVIDIA Kernel Module {NEW_DRIVER}")
    assert host.install("550", "--flavour", "open").report["reboot_needed"]
    modules = {name for name in host.installed() if "-kernel-" in name}
    assert modules == {"nvidia-open-kernel-dkms", "nvidia-open-kernel-support"}

    host.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module")
    automatic = host.install("550").report
    assert (automatic["changed"], automatic["reboot_needed"]) == (False, False)


def test_every_run_reports_a_needed_reboot_until_it_has_happened(host):
    host.add_device("0000:01:00.0", H100, driver="nouveau")
    assert host.install("550").report["reboot_needed"]
    again = host.install("550")
    assert (again.code, again.report["changed"], again.report["reboot_needed"]) == (1, False, True)
    assert again.report["warnings"] == ["A reboot is needed: nouveau is bound to 0000:01:00.0."]

    host.add_device("0000:01:00.0", H100, driver="nvidia")
    host.write("sys/module/nvidia/version", OLD_DRIVER)
    assert f"is {OLD_DRIVER}, not {NEW_DRIVER}" in host.install("550").report["warnings"][0]
    host.write("sys/module/nvidia/version", NEW_DRIVER)
    assert host.install("550").code == 0


def test_named_packages_replace_the_defaults_and_their_dependencies_are_held(host):
    host.write("etc/os-release", "ID=devuan\n")
    assert "--package" in host.install_error("550")
    named = ("--package", "nvidia-open-kernel-dkms", "--package", "libcuda1")
    assert "not the one asked for" in host.install_error("550", *named, "--flavour", "proprietary")
    assert host.install(OLD_DRIVER, *named).code == 0
    assert "nvidia-smi" not in host.installed()
    assert f"linux-headers-{KERNEL}" in host.installed()
    assert host.held() == packages_at(OLD, host) > {"libcuda1", "libnvidia-ptxjitcompiler1"}


def test_nvlink_5_gets_fabric_manager_and_nvlsm_with_no_switch_on_the_pci_bus(host):
    host.add_device("0000:01:00.0", B200)
    host.add_device("0000:05:00.0", 0x1021, 0x020700, vendor=0x15B3)
    host.write("sys/bus/pci/devices/0000:05:00.0/vpd", "\x82\x00VA:SMDL=SW_MNG\x00")
    host.write(f"lib/modules/{KERNEL}/modules.builtin", "kernel/mlx5_ib.ko\nkernel/ib_umad.ko\n")
    names = ("nvidia-kernel-open-dkms", "libcuda1", "nvidia-driver-cuda", "nvidia-fabricmanager")
    host.publish(*(Package(name, "580.95.05-1") for name in names))
    host.publish(Package("nvlsm", "2025.06.6-1"), Package("infiniband-diags", "44.0-2"))
    host.publish(Package("infiniband-diags", "99-1"))
    host.write("etc/apt/preferences", "Package: infiniband-*\nPin: version 99*\nPin-Priority: 1")
    assert host.install("580", "--source", "nvidia").code == 0
    assert host.held() == {*names, "nvlsm", "nvidia-persistenced"}
    assert host.installed()["infiniband-diags"] == "44.0-2"


def test_headers_cover_the_next_kernel_and_later_ones_without_installing_a_kernel(host):
    host.publish(Package("linux-image-amd64", "6.1.9-1"))
    host.add_repository_to_sources()
    host.apt("apt-get", "install", "linux-image-amd64")
    host.add_kernel("6.1.0-10-amd64")
    assert "linux-headers-6.1.0-10-amd64" in host.install_error("550", add_repository=False)

    host.write("proc/sys/kernel/osrelease", "6.1.0-1-amd64")
    host.publish(Package("linux-headers-6.1.0-10-amd64", "1"))
    host.publish(*(Package("linux-headers-amd64", version) for version in ("6.1.9-1", "6.1.99-1")))
    warnings = host.install("550", add_repository=False).report["warnings"]
    assert "no headers for the running kernel, 6.1.0-1-amd64" in warnings[0]
    assert {name: version for name, version in host.installed().items() if "headers" in name} == {
        "linux-headers-6.1.0-10-amd64": "1",
        "linux-headers-amd64": "6.1.9-1",
    }


def test_a_failed_build_is_reported_and_finished_by_the_next_run(host):
    module = debian_driver(NEW_DRIVER)[0]
    module.scripts["postinst"] = (
        '#!/bin/sh\necho "$DEBIAN_FRONTEND $NEEDRESTART_SUSPEND" >"$DPKG_ROOT/environment"\n'
        '[ -e "$DPKG_ROOT/fixed" ] || { echo "Error! Bad return status"; exit 1; }\n'
    )
    host.publish(module)
    failed = host.install("550")
    assert failed.code == 2
    assert "Error! Bad return status" in failed.errors
    assert "do not reboot" in failed.errors
    assert host.read("environment") == "noninteractive 1\n"
    assert not (host.root / "etc/modprobe.d").exists()

    host.write("fixed", "")
    assert f"finish installing nvidia-kernel-dkms {NEW}" in host.install("550").report["actions"]
    assert host.held() > packages_at(NEW, host)


def test_an_initramfs_that_could_not_be_rebuilt_is_tried_again(host):
    working = shutil.copy(host.root / "usr/sbin/update-initramfs", host.root.parent)
    host.write_program("update-initramfs", "echo No space left >&2; exit 1", "usr/sbin")
    assert "was not rebuilt: No space left" in host.install("550").errors
    shutil.copy(working, host.root / "usr/sbin")
    assert host.install("550").report["actions"] == [f"rebuild the initramfs of {KERNEL}"]


@pytest.mark.parametrize("has_switch", [True, False])
def test_fabric_manager_is_enabled_only_on_a_host_with_an_nvswitch(host, has_switch):
    host.add_device(
        "0000:07:00.0", SWITCH if has_switch else H100, 0x68000 if has_switch else 0x30200
    )
    host.write("run/systemd/system/.booted", "")
    print_state = "printf 'LoadState=loaded\\nUnitFileState=disabled\\n'"
    host.write_program("systemctl", f'echo "$@" >>{host.root}/calls; {print_state}')

    host.install("550")

    assert "start -- nvidia-persistenced.service" in host.read("calls")
    assert ("enable --no-reload -- nvidia-fabricmanager" in host.read("calls")) == has_switch


def test_download_only_works_during_a_job_and_fetches_all_that_the_install_needs(host):
    host.add_device("0000:01:00.0", H100)
    host.install(OLD_DRIVER)
    host.add_repository_to_sources()
    host.write("etc/apt/sources.list", f"deb [trusted=yes] copy:{host.repository} ./\n")
    host.add_process(7, "trainer", "/dev/nvidia0")

    report = host.install(NEW_DRIVER, "--download-only", add_repository=False).report

    assert f"prepare to change libcuda1 from {OLD} to {NEW}" in report["actions"]
    assert packages_at(NEW, host) == set()
    assert (
        "still in use by trainer (pid 7)" in host.run("driver", "wait-idle", "--timeout=0").errors
    )
    shutil.rmtree(host.root / "proc/7")
    assert host.run("driver", "wait-idle", "--timeout=0").code == 0
    for package in host.repository.glob("*.deb"):
        package.unlink()
    assert host.install(NEW_DRIVER, add_repository=False).code == 0
    assert "libcuda1" in packages_at(NEW, host)


def test_a_kernel_is_installed_with_its_headers_and_never_changes_the_held_driver(host):
    host.add_device("0000:01:00.0", H100)
    host.install(OLD_DRIVER)
    image, headers = (f"linux-{part}-6.1.0-10-amd64" for part in ("image", "headers"))
    host.publish(
        Package(image, "1"),
        Package(headers, "1"),
        Package("linux-image-x", "1", f"libcuda1 (= {NEW})"),
    )
    host.add_repository_to_sources()

    assert host.run("kernel", "install", "linux-image-x").code == 2
    assert host.run("kernel", "install", image, "--download-only", "--json").report["changed"]
    assert image not in host.installed()
    host.add_kernel("6.1.0-10-amd64")
    assert host.run("kernel", "install", image, "--json").report["reboot_needed"]
    assert {image, headers} <= host.installed().keys()
    assert packages_at(NEW, host) == set()
