"""The boot work, with real mknod under a scratch root and a script for modprobe."""

import os
import shutil
import stat

import pytest

from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.nvidia.prepare import prepare

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="mknod needs root")

MODPROBE = """#!/bin/sh
cd "$(dirname "$0")/.."
[ -e "refuse-$1" ] && { echo "FATAL: Module $1 not found" >&2; exit 1; }
case $1 in
nvidia) mkdir -p sys/module/nvidia; echo "120 nvidia-frontend" >>proc/devices ;;
nvidia-uvm) mkdir -p sys/module/nvidia_uvm; echo "121 nvidia-uvm" >>proc/devices ;;
esac
"""
GPU = "sys/bus/pci/devices/0000:01:00.0"


@pytest.fixture
def host(root):
    files = {
        "sbin/modprobe": MODPROBE,
        f"{GPU}/vendor": "0x10de",
        f"{GPU}/class": "0x030200",
        "proc/devices": "Character devices:\n",
        "proc/driver/nvidia/gpus/0000:01:00.0/information": "Model: \t X\nDevice Minor: \t 3\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "sbin/modprobe").chmod(0o755)
    return root


def changes(host, dry_run=False):
    return list(prepare(Root(host), dry_run))


def nodes(host):
    found = {path.name: path.stat().st_rdev for path in host.glob("dev/nvidia*")}
    return {name: (os.major(number), os.minor(number)) for name, number in found.items()}


def test_modules_nodes_and_symlinks_are_made_once(host):
    assert "load the module nvidia-uvm" in changes(host)

    assert nodes(host) == {
        "nvidiactl": (120, 255),
        "nvidia3": (120, 3),
        "nvidia-uvm": (121, 0),
        "nvidia-uvm-tools": (121, 1),
    }
    assert stat.S_IMODE((host / "dev/nvidia3").stat().st_mode) == 0o666
    assert (host / "dev/char/120:3").resolve() == host / "dev/nvidia3"
    assert changes(host) == []


def test_a_bad_configuration_does_not_stop_the_preparation(host, agent):
    agent.configure(log_levle="debug")

    done = agent.cli("prepare")

    assert (done.returncode, "log_levle" in done.stderr) == (0, True)
    assert "nvidia3" in nodes(host)


def test_a_dry_run_changes_nothing(host):
    before = sorted(host.rglob("*"))
    assert changes(host, dry_run=True) == ["load the module nvidia", "load the module nvidia-uvm"]
    assert sorted(host.rglob("*")) == before


def test_a_node_with_a_stale_number_or_a_directory_in_its_place_is_replaced(host):
    changes(host)
    (host / "proc/devices").write_text("120 nvidia\n122 nvidia-uvm\n\nBlock devices:\n7 nvidia\n")
    (host / "dev/nvidia3").unlink()
    (host / "dev/nvidia3").mkdir()

    changes(host)

    assert (nodes(host)["nvidia-uvm"], nodes(host)["nvidia3"]) == ((122, 0), (120, 3))


def test_the_modules_own_owner_and_mode_are_honoured(host):
    (host / "proc/driver/nvidia/params").write_text("DeviceFileGID: 44\nDeviceFileMode: 432\n")
    changes(host)
    status = (host / "dev/nvidia3").stat()
    assert (status.st_gid, stat.S_IMODE(status.st_mode)) == (44, 0o660)


def test_a_site_that_makes_its_own_nodes_gets_only_the_symlinks(host):
    (host / "proc/driver/nvidia/params").write_text("ModifyDeviceFiles: 0\n")
    (host / "dev/nvidia-caps").mkdir(parents=True)
    os.mknod(host / "dev/nvidia-caps/nvidia-cap1", stat.S_IFCHR, os.makedev(123, 1))

    with pytest.raises(GpunodeError, match=r"/dev/nvidiactl: .*NVreg_ModifyDeviceFiles=0"):
        changes(host)

    assert (host / "dev/char/123:1").resolve() == host / "dev/nvidia-caps/nvidia-cap1"
    assert not (host / "dev/nvidiactl").exists()


def test_a_module_that_will_not_load_is_named_and_the_rest_is_done(host):
    (host / "refuse-nvidia-uvm").touch()
    with pytest.raises(GpunodeError, match="cannot load nvidia-uvm: FATAL: Module nvidia-uvm"):
        changes(host)
    assert nodes(host).keys() == {"nvidiactl", "nvidia3"}


def test_without_sysfs_proc_shows_that_the_modules_are_loaded(host):
    shutil.rmtree(host / "sys")
    (host / "proc/driver/nvidia/version").touch()
    (host / "proc/devices").write_text("120 nvidia\n121 nvidia-uvm\n")

    assert {change.split()[0] for change in changes(host)} == {"create", "link"}


def test_a_host_whose_gpus_are_all_passed_through_is_left_alone(host):
    (host / GPU / "driver").symlink_to("../../drivers/vfio-pci")
    assert changes(host) == []
