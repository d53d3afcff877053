"""Installs and upgrades the driver with the VM's own apt, from a repository of dummy packages."""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import pytest

from helpers.fleet import BUDGETS, Fleet, budget
from lab.image import POD_IMAGE
from lab.lab import NODE
from lab.node import CONFIG, PODS
from lab.playbooks import play, play_and_fail
from lab.repository import NEW_DRIVER, OLD_DRIVER, build_driver_repository, debian_driver, publish
from lab.snapshots import INSTALLED, Snapshot

REPOSITORY = "file:/srv/driver ./"
MANAGE = {
    "gpunode_driver_mode": "manage",
    "gpunode_driver_repositories": [REPOSITORY],
    "gpunode_driver_fabric_manager": True,
    "gpunode_driver_toolkit_version": "1.17",
}
SETTINGS = {"simulate": "h100x8", "mig_strategy": "mixed"}
UPGRADE = {
    "gpunode_driver_version": NEW_DRIVER,
    "gpunode_driver_repositories": [REPOSITORY],
    "gpunode_agent_config": SETTINGS,
    "gpunode_fleet_drain_force": True,
    "gpunode_verify_pod_image": POD_IMAGE,
    "gpunode_verify_pod_command": ["/bin/busybox", "ls", "/dev/nvidiactl"],
    "gpunode_verify_pod_spec": {"hostNetwork": True},
}
MIG_LAYOUT = {"devices": [7], "mig-enabled": True, "mig-devices": {"1g.10gb": 2, "3g.40gb": 1}}
FABRIC_UNIT = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
# The new driver's module fails to build while this file exists.
BUILD_FAILS = "/srv/build-fails"
UNFINISHED = "gpunode/unfinished-upgrade-driver"
POD = "job"


def add_repository(node):
    module = debian_driver(NEW_DRIVER)[0]
    script = f"#!/bin/sh\n! ls {BUILD_FAILS} || {{ echo Error! Bad build; exit 1; }}\n"
    module.scripts = {"postinst": script}
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as directory:
        build_driver_repository(Path(directory), node.vm.output("uname -r"))
        with tarfile.open(fileobj=archive, mode="w:gz") as members:
            members.add(publish(Path(directory), module), "driver")
    node.vm.write("/srv/driver.tar.gz", archive.getvalue())
    node.vm.write("/etc/systemd/system/nvidia-fabricmanager.service", FABRIC_UNIT)
    node.vm.shell("tar -x -C /srv -f /srv/driver.tar.gz; chmod -R a+rX /srv/driver")


def pretend_the_old_module_is_loaded(node):
    # Only a reboot takes this mount away, as it would the old module.
    node.vm.shell(f"""
        mount -t tmpfs modules /sys/module
        mkdir /sys/module/nvidia
        echo {OLD_DRIVER} >/sys/module/nvidia/version
    """)


def install_old_driver(node):
    """Installs the old driver, partitions one GPU, and starts a pod on another."""
    add_repository(node)
    node.vm.write(CONFIG, json.dumps(SETTINGS))
    node.vm.write(
        "/run/mig.yaml", json.dumps({"version": "v1", "mig-configs": {"x": [MIG_LAYOUT]}})
    )
    node.vm.shell(f"""
        gpunode config reload
        gpunode mig apply /run/mig.yaml
        gpunode driver install --version {OLD_DRIVER} --repository '{REPOSITORY}'
    """)
    pretend_the_old_module_is_loaded(node)
    node.wait_for_gpus(2, "nvidia.com/mig-1g.10gb")
    node.wait_for_gpus(7)
    node.start_pod(gpus=1, name=POD)


OLD_DRIVER_IN_USE = Snapshot("old-driver-in-use", INSTALLED, install_old_driver)


def installed(node):
    names = "libnvidia-ml1 nvidia-fabricmanager-550"
    return node.vm.output(f"cd /usr/share/gpunode-lab && cat {names}").split()


def mig_devices(node):
    return [device["id"] for gpu in node.status()["gpus"] for device in gpu["slices"]]


@pytest.mark.slow
def test_a_pinned_set_is_previewed_installed_and_held(node):
    add_repository(node)
    variables = MANAGE | {"gpunode_driver_version": OLD_DRIVER}

    preview = play("site", "--tags=driver", "--check", "--diff", **variables)
    assert "+blacklist nouveau" in preview.stdout
    assert (
        node.vm.output("apt-mark showhold; find /etc/apt /etc/modprobe.d -name '*gpunode*'") == ""
    )

    play("site", "--tags=driver", **variables)
    assert node.unit("nvidia-fabricmanager", "ActiveState") == "active"
    assert "gpunode-nouveau.conf" in node.vm.output("lsinitramfs /boot/initrd.img-*")
    node.vm.shell("apt-get update; apt-get dist-upgrade --yes")
    assert installed(node) == [f"{OLD_DRIVER}-1"] * 2
    assert "changed=0" in play("site", "--tags=driver", **variables).text


@pytest.mark.slow
@pytest.mark.starts_from(OLD_DRIVER_IN_USE)
def test_a_new_driver_under_a_loaded_module_reboots_only_when_allowed(node):
    node.delete_pods()
    variables = MANAGE | {"gpunode_driver_version": NEW_DRIVER, "gpunode_agent_config": SETTINGS}
    boot = node.boot_id()

    played = play("site", "--tags=driver,verify", **variables)
    assert "The new driver needs a reboot. Drain the node" in played.text
    assert installed(node) == [f"{NEW_DRIVER}-1"] * 2
    assert node.boot_id() == boot

    play("site", "--tags=driver", gpunode_driver_reboot_ok=True, **variables)
    assert node.boot_id() != boot
    node.wait_for_gpus(7)


@pytest.mark.starts_from(OLD_DRIVER_IN_USE)
def test_an_upgrade_drains_reboots_keeps_the_mig_devices_and_uncordons(node):
    boot, devices = node.boot_id(), mig_devices(node)

    play("upgrade_driver", **UPGRADE)

    assert node.boot_id() != boot
    assert node.vm.output("cat /usr/share/gpunode-lab/libcuda1") == f"{NEW_DRIVER}-1"
    assert POD not in [pod["metadata"]["name"] for pod in node.cluster.get(PODS)["items"]]
    assert (len(devices), mig_devices(node)) == (3, devices)
    assert node.rollout_state == (False, set())


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.starts_from(OLD_DRIVER_IN_USE)
def test_an_upgrade_that_is_blocked_or_fails_says_so_on_the_node_and_a_later_run_finishes(node):
    fleet, boot, container = Fleet(node.cluster), node.boot_id(), node.container_id(POD)
    node.cluster.request("PATCH", f"{PODS}/{POD}", {"metadata": {"labels": {"app": "job"}}})
    node.cluster.request("POST", BUDGETS, budget("job"))

    play_and_fail("upgrade_driver", gpunode_fleet_drain_timeout=5, **UPGRADE)
    assert f"{POD} waits for the budget default/job" in fleet.annotations(NODE)[UNFINISHED]
    assert (fleet.is_cordoned(NODE), node.container_id(POD)) == (True, container)

    node.cluster.request("DELETE", BUDGETS)
    node.vm.shell(f"touch {BUILD_FAILS}")
    play_and_fail("upgrade_driver", **UPGRADE)
    assert "Bad build" in fleet.annotations(NODE)[UNFINISHED]
    assert (fleet.is_cordoned(NODE), node.status()["maintenance"]) == (True, None)
    assert node.boot_id() == boot

    node.vm.shell(f"rm {BUILD_FAILS}")
    play("upgrade_driver", **UPGRADE)
    assert node.boot_id() != boot
    assert node.vm.output("cat /usr/share/gpunode-lab/libcuda1") == f"{NEW_DRIVER}-1"
    assert node.rollout_state == (False, set())
