"""Every rollout on one node, under one running GPU pod. Each test starts where the last ended."""

import io
import json
import os
import re
import sys
import tarfile

import pytest

from helpers.fleet import BUDGETS, DAEMONSETS, Fleet, budget, daemonset, pod_spec
from helpers.hosts import profile
from lab.debian import KEYRING
from lab.image import POD_IMAGE, debian_mirror
from lab.lab import NODE
from lab.node import CONFIG, Node, eventually
from lab.package import next_release
from lab.repository import NEW_DRIVER, OLD_DRIVER, build_driver_repository, debian_driver, publish
from lab.support import PROJECT, run

pytestmark = pytest.mark.slow
SWITCH = "nvidia.com/gpu.deploy.device-plugin"
SHARED = "nvidia.com/gpu.shared"
GPUS = [gpu.identity for gpu in profile("h100x8").gpus]
COMMON = {"gpunode_verify_timeout": 300, "gpunode_agent_config": {"simulate": "h100x8"}}
TEST_POD = {
    "gpunode_verify_pod_image": POD_IMAGE,
    "gpunode_verify_pod_command": ["/bin/busybox", "ls", "/dev/nvidiactl"],
    "gpunode_verify_pod_spec": {"hostNetwork": True},
}


class Scenario:
    """A host with no gpunode, whose GPUs an operator's plugin shares under a name of its own."""

    def __init__(self):
        node = self.node = Node()
        self.fleet = Fleet(node.cluster)
        node.vm.write(CONFIG, "simulate: h100x8\n")
        node.vm.write("/srv/rival/gpunode.pyz", (PROJECT / "dist/gpunode.pyz").read_bytes())
        node.vm.write("/srv/rival/rival.py", (PROJECT / "tests/lab/rival.py").read_text())
        node.vm.shell("""
            python3 /srv/rival/gpunode.pyz prepare
            systemctl stop gpunode || true
            python3 /srv/rival/gpunode.pyz node reset
            dpkg --purge gpunode python3-systemd python3-yaml
            rm -rf /etc/gpunode /run/cdi/*
        """)
        node.cluster.request("PATCH", f"nodes/{NODE}", {"metadata": {"labels": {SWITCH: "true"}}})
        node.cluster.request("POST", DAEMONSETS, self._plugin())
        node.wait_for_gpus(16, SHARED)
        self.pod = node.start_pod(gpus=1, resource=SHARED)
        self.container, self.devices = node.container_id(self.pod), node.gpu_nodes_in(self.pod)

    def check_pod(self):
        assert self.node.container_id(self.pod) == self.container
        for name in self.devices:
            # No driver stands behind a simulated node. Getting that far proves the access.
            assert "No such device" in self.node.in_pod(self.pod, f"cat /dev/{name}")

    @property
    def state(self):
        return self.fleet.is_cordoned(NODE), self.fleet.annotations(NODE).keys() - {
            "gpunode/labels"
        }

    def _plugin(self):
        devices = [f"{gpu.uuid}::{n}=/dev/nvidia{gpu.minor}" for gpu in GPUS for n in range(2)]
        program = ["/usr/bin/python3", "/srv/rival/rival.py", "/var/lib/kubelet/device-plugins"]
        spec = pod_spec(POD_IMAGE, hostNetwork=True, nodeSelector={SWITCH: "true"})
        # The image has no Python, so it borrows the host's.
        paths = dict(enumerate(["/usr", "/lib", "/lib64", "/srv/rival", program[-1]]))
        spec["volumes"] = [{"name": f"v{n}", "hostPath": {"path": p}} for n, p in paths.items()]
        spec["containers"][0] |= {
            "command": [*program, SHARED, *devices],
            "env": [{"name": "PYTHONPATH", "value": "/srv/rival/gpunode.pyz"}],
            "imagePullPolicy": "Never",
            "volumeMounts": [{"name": f"v{n}", "mountPath": p} for n, p in paths.items()],
        }
        return daemonset("nvidia-device-plugin", spec | {"terminationGracePeriodSeconds": 30})


@pytest.fixture(scope="module")
def scenario():
    scenario = Scenario()
    yield scenario
    scenario.node.cluster.request("DELETE", DAEMONSETS)
    scenario.node.delete_pods()


@pytest.fixture
def play(playbook):
    def succeed(name, *options, code=0, **variables):
        played = playbook(name, *options, **COMMON | variables)
        assert played is None or played.returncode == code, played.stdout + played.stderr
        return played and " ".join(played.stdout.split())

    return succeed


def test_a_preview_changes_nothing_and_a_shadow_installs_with_no_repository(
    scenario, play, tmp_path
):
    vm = scenario.node.vm
    assert f"Would label {NODE} {SWITCH}=false" in play("migrate", "--check")
    assert (vm.output("ls /etc /usr/bin | grep -c gpunode || true"), scenario.state) == (
        "0",
        (False, set()),
    )

    run("ansible-galaxy", "collection", "build", PROJECT, cwd=tmp_path)
    source = f"deb [signed-by={KEYRING}] {debian_mirror()} {os.environ['SUITE']} main"
    pack = [sys.executable, PROJECT / "packaging/offline/pack.py", "--output", tmp_path]
    archive = run(*pack, "--source", source, timeout=900).stdout.strip()
    vm.shell("mv /srv/packages /srv/hidden")
    try:
        said = play(
            "migrate", gpunode_migrate_shadow_only=True, gpunode_agent_offline_archive=archive
        )
    finally:
        vm.shell("mv /srv/hidden /srv/packages")

    assert f"{SHARED}: 16 IDs stay" in said
    assert "+ nvidia.com/gpu.count=8" in said
    assert "nvidia.com/gpu.count" not in scenario.node.labels
    assert "is watching" not in vm.output(
        "journalctl _SYSTEMD_INVOCATION_ID=" + scenario.node.unit("gpunode", "InvocationID")
    )
    scenario.check_pod()


def test_a_migration_that_is_killed_is_finished_by_the_next_run(scenario, play):
    node = scenario.node
    play("migrate", until=lambda: node.labels[SWITCH] == "false")
    assert scenario.state[0]

    play("migrate")

    [resource] = node.status()["resources"]
    assert (resource["name"], resource["healthy"], resource["kubelet_connected"]) == (
        SHARED,
        16,
        True,
    )
    assert scenario.state == (False, {"gpunode/migrated-from"})
    scenario.check_pod()


def test_a_rollback_gives_the_gpus_back_under_a_cordon_made_by_hand(scenario, play):
    node = scenario.node
    ours = node.start_pod(gpus=1, resource=SHARED)
    container = node.container_id(ours)
    scenario.fleet.cordon_by_hand(NODE)

    play("rollback")

    assert (node.status()["shadow"], [*node.status()["rivals"]]) == (True, ["nvidia"])
    assert [key for key in node.labels if re.search("nvidia|gpunode", key)] == [SWITCH]
    assert scenario.state == (True, set())
    scenario.check_pod()
    node.vm.shell(f"ctr --namespace k8s.io tasks kill --signal KILL {container}")
    eventually("the container to restart", lambda: node.container_id(ours) not in (None, container))
    assert len(node.gpu_nodes_in(ours)) == 4
    node.cluster.request("DELETE", f"namespaces/default/pods/{ours}")

    play("migrate")
    assert scenario.state[0]
    scenario.check_pod()


def test_an_upgrade_and_a_downgrade_of_the_agent_keep_its_faults(scenario, play, tmp_path):
    node = scenario.node
    node.vm.shell("gpunode quarantine 7 --reason slow")
    for variables, is_next in (
        ({"gpunode_agent_package": str(next_release(tmp_path))}, True),
        ({}, False),
    ):
        play("upgrade", **variables)

        assert node.vm.output("dpkg-query --show gpunode").endswith("+next") == is_next
        assert node.status()["gpus"][7]["fault"] == "gpu.quarantined"
        assert scenario.state[0]
        scenario.check_pod()


def test_a_mig_change_that_is_killed_is_finished_and_spares_the_other_gpus(
    scenario, play, tmp_path
):
    node = scenario.node
    node.vm.write(CONFIG, "simulate: h100x8\nmig_strategy: mixed\n")
    node.vm.shell("gpunode config reload")
    index = next(gpu["index"] for gpu in node.status()["gpus"] if not gpu["pods"])
    entry = {"devices": [index], "mig-enabled": True, "mig-devices": {"1g.10gb": 2, "3g.40gb": 1}}
    (file := tmp_path / "mig.yaml").write_text(
        json.dumps({"version": "v1", "mig-configs": {"x": [entry]}})
    )
    faults = "/run/gpunode/simulation/faults.json"
    node.vm.write(
        faults, json.dumps({"calls": [{"effect": "hang", "function": "*CreateCompute*"}]})
    )

    play("mig", gpunode_mig_file=str(file), until=lambda: '"start"' in node.vm.read(faults))
    node.vm.shell("""
        # The command that holds the host's lock.
        kill -9 $(tr -cd 0-9 </run/gpunode-host.lock)
        gpunode simulate clear
    """)
    play("mig", gpunode_mig_file=str(file))

    node.wait_for_gpus(2, "nvidia.com/mig-1g.10gb")
    assert node.labels["nvidia.com/mig-3g.40gb.count"] == "1"
    assert scenario.state == (True, {"gpunode/migrated-from"})
    scenario.check_pod()


def test_collect_writes_a_report_with_a_row_for_an_unreachable_host(scenario, play, tmp_path):
    absent = {"ansible_host": "127.0.0.1", "ansible_ssh_common_args": "-oProxyCommand=false"}
    (tmp_path / "more.json").write_text(json.dumps({"gpu_nodes": {"hosts": {"gpu-2": absent}}}))

    play(
        "collect",
        "--inventory",
        tmp_path / "more.json",
        gpunode_collect_directory=str(tmp_path / "out"),
    )

    page = (tmp_path / "out/report.html").read_text()
    assert re.search("(?s)2 hosts; 7 of 8 GPUs.*gpu-2.*could not be reached.*gpu.quarantined", page)
    assert scenario.node.vm.output("find /tmp -maxdepth 1 -name 'gpunode.*'") == ""


def publish_drivers(node, directory):
    build_driver_repository(directory, node.vm.output("uname -r"))
    module = debian_driver(NEW_DRIVER)[0]
    module.scripts = {
        "postinst": "#!/bin/sh\n! ls /srv/build-fails || { echo Error! Bad build; exit 1; }\n"
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as members:
        members.add(publish(directory, module), "driver")
    node.vm.write("/srv/driver.tar.gz", archive.getvalue())
    node.vm.shell("tar -x -C /srv -f /srv/driver.tar.gz; chmod -R a+rX /srv/driver")
    node.vm.shell("touch /srv/build-fails")


DRIVER = TEST_POD | {
    "gpunode_driver_version": NEW_DRIVER,
    "gpunode_driver_repositories": ["file:/srv/driver ./"],
    "gpunode_agent_config": {"simulate": "h100x8", "mig_strategy": "mixed"},
    "gpunode_fleet_drain_force": True,
}


def test_a_driver_upgrade_that_a_budget_blocks_or_that_fails_says_so_on_the_node(
    scenario, play, tmp_path
):
    node, fleet = scenario.node, scenario.fleet
    publish_drivers(node, tmp_path)
    node.vm.shell(f"""
        gpunode driver install --version {OLD_DRIVER} --repository 'file:/srv/driver ./'
        # Only a reboot takes this mount away, as it would the old module.
        mount -t tmpfs modules /sys/module
        mkdir /sys/module/nvidia
        echo {OLD_DRIVER} >/sys/module/nvidia/version
    """)
    node.cluster.request(
        "PATCH", f"namespaces/default/pods/{scenario.pod}", {"metadata": {"labels": {"app": "job"}}}
    )
    node.cluster.request("POST", BUDGETS, budget("job"))
    boot = node.vm.read("/proc/sys/kernel/random/boot_id")

    play("upgrade_driver", code=2, gpunode_fleet_drain_timeout=5, **DRIVER)
    reason = fleet.annotations(NODE)["gpunode/unfinished-upgrade-driver"]
    assert f"{scenario.pod} waits for the budget default/job" in reason
    assert scenario.state[0]
    scenario.check_pod()

    node.cluster.request("DELETE", BUDGETS)
    fleet.cordon_by_hand(NODE, None)
    play("upgrade_driver", code=2, **DRIVER)
    assert "Bad build" in fleet.annotations(NODE)["gpunode/unfinished-upgrade-driver"]
    assert scenario.state[0]
    assert (node.status()["maintenance"], node.vm.read("/proc/sys/kernel/random/boot_id")) == (
        None,
        boot,
    )


def test_the_next_run_reboots_into_the_new_driver_keeps_the_mig_devices_and_uncordons(
    scenario, play
):
    def mig_devices():
        return [device["id"] for gpu in node.status()["gpus"] for device in gpu["slices"]]

    node = scenario.node
    boot, before = node.vm.read("/proc/sys/kernel/random/boot_id"), mig_devices()
    node.vm.shell("rm /srv/build-fails")

    play("upgrade_driver", **DRIVER)

    assert node.vm.read("/proc/sys/kernel/random/boot_id") != boot
    assert node.vm.output("cat /usr/share/gpunode-lab/libcuda1") == f"{NEW_DRIVER}-1"
    assert (len(before), mig_devices()) == (3, before)
    assert scenario.state == (False, {"gpunode/migrated-from"})
