"""The real agent beside another device plugin: waiting, shadow mode, `diff` and `adopt`."""

import json
import socket
import subprocess
import sys

import pytest
import yaml

from gpunode.kubelet.api import deviceplugin_pb2 as api
from helpers.agent import ENVIRONMENT, Agent
from helpers.hosts import profile
from lab.support import PROJECT, wait_for

pytestmark = pytest.mark.slow
GPUS = [gpu.identity.uuid for gpu in profile("h100x8").gpus]
SPEC = "run/cdi/k8s.device-plugin.nvidia.com-gpu.json"


@pytest.fixture
def start_plugin(kubelet):
    """Returns a function that starts another device plugin, and waits until kubelet watches it."""
    started = []

    def start(ids=GPUS, resource="nvidia.com/gpu"):
        command = [
            sys.executable,
            PROJECT / "tests/lab/other_plugin.py",
            kubelet.directory,
            resource,
        ]
        command += [f"{device_id}=/dev/nvidia0" for device_id in ids]
        before = kubelet.sessions[-1] if kubelet.sessions else None
        started.append(
            subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)
        )
        kubelet.watching(after=before)
        return started[-1]

    kubelet.start()
    kubelet.run_pod("default/without-gpus")
    yield start
    for process in started:
        process.kill()
        process.communicate(timeout=30)


def endpoints(kubelet):
    return [session.request.endpoint.partition("-")[0] for session in kubelet.sessions]


def diff(agent, *options):
    done = agent.cli("diff", "--json", *options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_the_agent_waits_for_a_conflicting_plugin_and_registers_once_that_exits(
    agent, kubelet, start_plugin, root
):
    other_plugin = start_plugin()
    (root / SPEC).parent.mkdir(parents=True)
    (root / SPEC).write_text("theirs")

    problem = agent.start().wait_for_problem("kubelet.rival_plugin")

    assert "nvidia-gpu.sock" in problem["seen"]
    assert diff(agent)["resources"][0]["kept"] == 8
    assert (endpoints(kubelet), (root / SPEC).read_text()) == (["nvidia"], "theirs")

    other_plugin.kill()  # Its socket stays.

    agent.wait_until_ok()
    assert endpoints(kubelet) == ["nvidia", "gpunode"]
    assert other_plugin.communicate(timeout=30)[0] == "a stream is open\n", "kubelet's alone"
    assert GPUS[0] in (root / SPEC).read_text()


def test_diff_warns_that_new_pods_would_get_no_hooks(agent, start_plugin):
    start_plugin()
    agent.start(shadow=True)

    [warning] = diff(agent)["warnings"]

    assert "nvidia.com/gpu would get their devices in the direct mode" in warning
    assert f"Warning: {warning[:40]}" in agent.cli("diff").stdout


def test_diff_does_not_warn_for_a_vendor_that_needs_no_hooks(agent, start_plugin):
    start_plugin(["unknown"], "amd.com/gpu")
    agent.start(simulate="radeon", shadow=True, amd={"injection": "auto"})

    assert [resource["reply"] for resource in agent.status()["resources"]] == ["direct"]
    assert diff(agent)["warnings"] == []


def test_a_plugin_that_starts_later_leaves_our_stream_open_and_we_register_after_it_exits(
    agent, kubelet, start_plugin
):
    agent.start().wait_until_ok()
    ours = kubelet.watching()

    other_plugin = start_plugin()
    agent.wait_for_problem("kubelet.rival_plugin")
    assert diff(agent)["fits"]
    assert not ours.ended

    other_plugin.terminate()

    wait_for("a new registration", lambda: endpoints(kubelet) == ["gpunode", "nvidia", "gpunode"])
    agent.wait_until_ok()


@pytest.mark.parametrize("name", ["nvidia.com_hostdev.sock", "rdma-shared.sock", "amd.com_gpu"])
def test_a_plugin_for_other_devices_is_not_a_conflict(agent, kubelet, name):
    kubelet.start()
    with socket.socket(socket.AF_UNIX) as other_plugin:
        other_plugin.bind(str(kubelet.directory / name))
        other_plugin.listen()

        assert agent.start().wait_until_ok()["resources"][0]["kubelet_connected"]


def test_shadow_mode_publishes_nothing_until_it_is_turned_off(agent, kubelet, node):
    kubelet.start()
    kubelet.run_pod("default/without-gpus")
    labels = {
        "nvidia.com/gpu.count": "7",
        "nvidia.com/own": "x",
        "nvidia.com/gpu.deploy.dcgm": "true",
    }
    node.join().register(labels)
    agent.start(shadow=True, node={"enabled": True})

    changes = diff(agent)["labels"]

    assert (changes["nvidia.com/gpu.count"], changes["nvidia.com/own"]) == (["7", "8"], ["x", None])
    assert "nvidia.com/gpu.deploy.dcgm" not in changes
    status = agent.status()
    assert [problem["id"] for problem in status["problems"]] == ["agent.shadow"]
    assert (kubelet.sessions, node.metadata["labels"], status["metrics"]["address"]) == (
        [],
        labels,
        None,
    )

    agent.configure(node={"enabled": True})
    agent.ask("reload")
    session = kubelet.watching()
    node.wait_for_label("nvidia.com/gpu.count", "8")
    assert agent.http().is_success

    agent.configure(shadow=True, node={"enabled": True})
    agent.ask("reload")
    wait_for("the stream to end", lambda: session.ended)
    assert agent.cli("node", "reset").returncode == 0
    assert node.metadata["labels"] == labels


@pytest.mark.parametrize(
    ("host", "resource", "ids", "expected"),
    [
        (
            "h100x8",
            "gpu.shared",
            [f"{gpu}::{n}" for gpu in GPUS for n in range(4)],
            {
                "pools": [
                    {
                        "instead_of": "nvidia.com/gpu",
                        "resource": "nvidia.com/gpu.shared",
                        "replicas": 4,
                    }
                ]
            },
        ),
        ("h100x8", "gpu", GPUS[:7], {"pools": [{"gpus": GPUS[7:], "exclude": True}]}),
        (
            "a100-halves",
            "mig-3g.20gb",
            [
                mig_device.uuid
                for gpu in profile("a100-halves").gpus
                for mig_device in gpu.structure.mig_devices
            ],
            {"mig_strategy": "mixed"},
        ),
    ],
    ids=["time-slicing", "one excluded", "MIG"],
)
def test_what_was_really_advertised_is_adopted(
    agent, kubelet, start_plugin, host, resource, ids, expected
):
    other_plugin = start_plugin(ids, f"nvidia.com/{resource}")
    refused = agent.start(simulate=host, shadow=True).cli("diff")
    assert (refused.returncode, "Obstacle: nvidia.com/gpu would gain" in refused.stdout) == (
        2,
        True,
    )

    assert agent.cli("adopt").returncode == 0

    assert yaml.safe_load((agent.root / "etc/gpunode/adopted.yaml").read_text()) == expected
    assert diff(agent)["obstacles"] == []
    theirs = kubelet.watching()
    other_plugin.terminate()
    agent.stop()
    agent.start(simulate=host)
    ours = kubelet.watching(after=theirs)
    assert (ours.request.resource_name, sorted(ours.healthy)) == (
        f"nvidia.com/{resource}",
        sorted(ids),
    )


def test_a_gpu_that_the_old_plugin_reports_unhealthy_is_not_excluded(agent, start_plugin, node):
    start_plugin(GPUS[:7])
    node.join().register().set_status(capacity={"nvidia.com/gpu": "8"})

    report = diff(agent.start(shadow=True, node={"enabled": True}))

    assert (report["resources"][0]["added"], report["obstacles"]) == (GPUS[7:], [])


def test_a_plugin_that_is_down_is_known_by_the_nodes_capacity(agent, kubelet, node):
    kubelet.start()
    kubelet.run_pod("default/without-gpus")
    capacity = {"nvidia.com/gpu": "0", "nvidia.com/gpu.shared": "32", "nvidia.com/hostdev": "4"}
    node.join().register().set_status(capacity=capacity)

    [obstacle] = diff(agent.start(shadow=True, node={"enabled": True}))["obstacles"]

    assert "32 of nvidia.com/gpu.shared" in obstacle


def test_adopt_never_overrides_the_operators_own_pools(agent, start_plugin):
    start_plugin()
    agent.start(shadow=True, pools=[{"resource": "nvidia.com/h100"}])

    done = agent.cli("adopt")

    assert (done.returncode, "configuration prevent a match" in done.stderr) == (2, True)
    assert not (agent.root / "etc/gpunode/adopted.yaml").exists()


@pytest.mark.parametrize(
    ("response", "obstacle"),
    [
        ({"cdi_devices": [{"name": f"k8s.device-plugin.nvidia.com/gpu={GPUS[0]}"}]}, None),
        ({"annotations": {"cdi.k8s.io/x": "k8s.device-plugin.nvidia.com/gpu=0"}}, None),
        ({"cdi_devices": [{"name": "nvidia.com/gpu=all"}]}, None),
        ({"mounts": [{"host_path": "/dev/null", "container_path": "/var/run/x"}]}, None),
        ({"annotations": {"cdi.k8s.io/x": "k8s.device-plugin.nvidia.com/gds=all"}}, "gds=all"),
        ({"mounts": [{"host_path": "/run/nvidia/mps/shm"}]}, "/run/nvidia/mps/shm"),
        ({"devices": [{"host_path": "/run/nvidia/driver/dev/nvidia0"}]}, "/run/nvidia/driver"),
    ],
)
def test_a_checkpointed_response_that_needs_the_old_plugin_is_an_obstacle(
    agent, kubelet, start_plugin, response, obstacle
):
    start_plugin()
    kubelet.run_pod("team/trainer", "nvidia.com/gpu", GPUS[:1])
    kubelet.checkpoint_pod(api.ContainerAllocateResponse(**response), gpu=GPUS[:1])

    report = diff(agent.start(shadow=True))

    assert [
        (obstacle in message, "team/trainer" in message) for message in report["obstacles"]
    ] == ([(True, True)] if obstacle else [])
    assert "env NVIDIA_VISIBLE_DEVICES=void" in report["replies"]["nvidia.com/gpu"]["added"]


def test_metric_names_are_compared_with_the_old_exporters(agent, start_plugin, root):
    start_plugin()
    (root / "old").mkdir()
    old = Agent(root / "old").start(simulate="two-vendors")
    try:
        url = str(old.http().url)
        report = diff(agent.start(shadow=True), "--metrics", url)
    finally:
        old.stop()

    assert report["metrics"]["kept"] > 10
    assert "gpu_power_usage" in report["metrics"]["lost"]
    assert "DCGM_FI_DEV_GPU_TEMP" not in report["metrics"]["lost"]
    assert "the old exporter's names" in diff(agent, "--metrics", url)["gaps"][-1]
