"""`gpunode driver install` on an AMD host, with the real apt and dpkg."""

import pytest

from helpers.apt_host import KERNEL, AptHost
from lab.repository import Package

pytestmark = pytest.mark.slow
FIRMWARE = Package("firmware-amd-graphics", "20230210-5")
MODULE = f"lib/modules/{KERNEL}/kernel/drivers/gpu/drm/amd/amdgpu/amdgpu.ko"


@pytest.fixture
def host(root):
    host = AptHost(root)
    host.add_device("0000:19:00.0", 0x74A1, 0x120000, vendor=0x1002)
    host.write(MODULE, "")
    host.write(f"lib/modules/{KERNEL}/modules.dep", f"{MODULE.split('/', 3)[3]}:\n")
    return host


def publish_in_host_sources(host, *packages):
    host.publish(*packages)
    host.add_repository_to_sources()


def test_missing_firmware_is_installed_once_and_matches_the_dry_run(host):
    publish_in_host_sources(host, FIRMWARE)
    before = host.files()
    planned = host.driver_install("--json", "--dry-run").report
    assert host.files() == before

    done = host.driver_install("--json").report

    assert done == planned | {"dry_run": False}
    assert (done["changed"], done["reboot_needed"]) == (True, False)
    assert host.installed() == {FIRMWARE.name: FIRMWARE.version}
    assert not host.driver_install("--json").report["changed"]


def test_a_module_that_was_loaded_without_its_firmware_needs_a_reboot(host):
    publish_in_host_sources(host, FIRMWARE)
    host.write("sys/module/amdgpu/initstate", "live")

    assert host.driver_install("--json").report["reboot_needed"]


def test_amds_own_module_comes_with_the_headers_to_build_it(host):
    publish_in_host_sources(host, Package("amdgpu-dkms", "6.10.5-1"))

    assert host.driver_install("--json", "--amd-package", "amdgpu-dkms").report["changed"]
    assert host.installed().keys() == {"amdgpu-dkms", f"linux-headers-{KERNEL}"}


def test_unavailable_firmware_is_an_error_that_names_its_repository_component(host):
    publish_in_host_sources(host)
    before = host.files()

    result = host.driver_install()

    assert result.code == 2
    assert "no apt repository has firmware-amd-graphics" in result.errors
    assert "non-free-firmware" in result.errors
    assert host.files() == before
