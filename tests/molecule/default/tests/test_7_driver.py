"""The driver role's `manage` mode on the VM's own apt, with dummy packages."""

import io
import tarfile

import pytest

from lab.repository import NEW_DRIVER, OLD_DRIVER, build_driver_repository

pytestmark = pytest.mark.slow
MANAGE = {
    "gpunode_driver_mode": "manage",
    "gpunode_driver_repositories": ["file:/srv/driver ./"],
    "gpunode_driver_fabric_manager": True,
    "gpunode_driver_toolkit_version": "1.17",
}
FABRIC_UNIT = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"


def installed(node):
    names = "libnvidia-ml1 nvidia-fabricmanager-550"
    return node.vm.output(f"cd /usr/share/gpunode-lab && cat {names}").split()


def test_a_pinned_set_is_previewed_installed_and_held(node, site, tmp_path):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as members:
        members.add(build_driver_repository(tmp_path, node.vm.output("uname -r")), "driver")
    node.vm.write("/srv/driver.tar.gz", archive.getvalue())
    node.vm.write("/etc/systemd/system/nvidia-fabricmanager.service", FABRIC_UNIT)
    node.vm.shell("tar -x -C /srv -f /srv/driver.tar.gz; chmod -R a+rX /srv/driver")
    variables = MANAGE | {"gpunode_driver_version": OLD_DRIVER}

    preview = site("--tags=driver", "--check", "--diff", **variables)
    assert "+blacklist nouveau" in preview.stdout
    assert (
        node.vm.output("apt-mark showhold; find /etc/apt /etc/modprobe.d -name '*gpunode*'") == ""
    )

    played = site("--tags=driver", **variables)
    assert played.returncode == 0, played.stdout
    assert node.unit("nvidia-fabricmanager", "ActiveState") == "active"
    assert "gpunode-nouveau.conf" in node.vm.output("lsinitramfs /boot/initrd.img-*")
    node.vm.shell("apt-get update; apt-get dist-upgrade --yes")
    assert installed(node) == [f"{OLD_DRIVER}-1"] * 2
    assert "changed=0" in site("--tags=driver", **variables).stdout


def test_a_new_driver_under_a_loaded_module_reboots_only_when_allowed(node, site):
    # Only a reboot takes this mount away, as it would the old module.
    node.vm.shell(f"""
        mount -t tmpfs modules /sys/module
        mkdir /sys/module/nvidia
        echo {OLD_DRIVER} >/sys/module/nvidia/version
    """)
    variables = MANAGE | {"gpunode_driver_version": NEW_DRIVER}
    boot = node.vm.read("/proc/sys/kernel/random/boot_id")

    played = site("--tags=driver,verify", **variables)
    assert played.returncode == 0, played.stdout
    assert "The new driver needs a reboot. Drain the node" in played.stdout
    assert installed(node) == [f"{NEW_DRIVER}-1"] * 2
    assert node.vm.read("/proc/sys/kernel/random/boot_id") == boot

    played = site("--tags=driver", gpunode_driver_reboot_ok=True, **variables)
    assert played.returncode == 0, played.stdout
    assert node.vm.read("/proc/sys/kernel/random/boot_id") != boot
    node.wait_until_served()
