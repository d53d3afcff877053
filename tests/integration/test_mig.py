"""`gpunode mig`, through pynvml on simulated GPUs, beside the real agent."""

import json
import subprocess
from dataclasses import replace

import pytest

from gpunode.sim.faults import CallFault, Job, ReadingOverride
from helpers.agent import COMMAND, ENVIRONMENT
from lab.support import wait_for

HALVES = {"3g.20gb": 2}
BALANCED = {"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}
SETTINGS = {"simulate": "a100-halves", "mig_strategy": "mixed"}


def write_layout(agent, *devices_per_gpu):
    """Writes a layout with the given MIG devices for GPU 0, 1 and so on. None means MIG off."""
    entries = [
        {"devices": [index], "mig-enabled": devices is not None, "mig-devices": devices or {}}
        for index, devices in enumerate(devices_per_gpu)
    ]
    path = agent.root / "layouts.yaml"
    path.write_text(json.dumps({"version": "v1", "mig-configs": {"wanted": entries}}))
    return path


def mig_device_ids(agent):
    return [sorted(device["id"] for device in gpu["slices"]) for gpu in agent.status()["gpus"]]


def inject(agent, *calls, **faults):
    agent.host.inject(replace(agent.host.faults, calls=calls, **faults))


@pytest.fixture
def mig_agent(agent, kubelet):
    """A running agent with two A100s, each of which has two MIG devices."""
    kubelet.start()
    agent.start(**SETTINGS).wait_until_ok()
    return agent


def test_only_the_gpu_that_differs_changes_and_all_consumers_are_updated(mig_agent, kubelet):
    before, file = mig_device_ids(mig_agent), write_layout(mig_agent, HALVES, BALANCED)
    kubelet.run_pod("team/trainer", "nvidia.com/mig-3g.20gb", before[0][:1])
    planned = mig_agent.cli("mig", "plan", file).stdout
    assert (
        planned == "would change GPU 1 from 2 x 3g.20gb to 2 x 1g.5gb, 1 x 2g.10gb, 1 x 3g.20gb\n"
    )
    assert mig_device_ids(mig_agent) == before

    done = mig_agent.cli("mig", "apply", file, "wanted")

    assert (done.returncode, done.stdout) == (0, planned.replace("would", "done:")), done.stderr
    kubelet.wait_for_healthy({"mig-1g.5gb": 2, "mig-2g.10gb": 1, "mig-3g.20gb": 3})
    assert mig_device_ids(mig_agent)[0] == before[0]
    assert mig_agent.ask("labels")["nvidia.com/mig-1g.5gb.count"] == "2"
    spec = (mig_agent.root / "run/cdi/k8s.device-plugin.nvidia.com-gpu.json").read_text()
    assert [uuid in spec for uuid in mig_device_ids(mig_agent)[1] + before[1]] == [True] * 4 + [
        False
    ] * 2
    assert mig_agent.cli("mig", "apply", file).stdout == "nothing to change\n"


def test_a_busy_gpu_is_refused_with_the_names_of_its_users(mig_agent, kubelet):
    before, file = mig_device_ids(mig_agent), write_layout(mig_agent, HALVES, None)
    kubelet.run_pod("team/trainer", "nvidia.com/mig-3g.20gb", before[1][:1])
    assert json.loads(mig_agent.cli("mig", "plan", file, "--json").stdout)["pods"] == [
        "team/trainer"
    ]
    assert "in use by team/trainer" in mig_agent.cli("mig", "apply", file).stderr

    kubelet.pods.clear()
    inject(mig_agent, jobs=(Job(4242, 1, 1),))
    assert "(pid 4242)" in mig_agent.cli("mig", "apply", file).stderr
    assert mig_device_ids(mig_agent) == before


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        ({"3g.20gb": 2, "1g.5gb": 1}, "has no room for"),
        ({"1g.5gb": 8}, "has no room for"),
        ({"1g.5gb+me": 2}, "has no room for"),
        ({"3g.40gb": 1}, "has no MIG profile 3g.40gb. Its profiles are 1g.5gb, 2g.10gb, 3g.20gb"),
    ],
)
def test_an_impossible_layout_changes_nothing(mig_agent, devices, cause):
    before = mig_device_ids(mig_agent)

    done = mig_agent.cli("mig", "apply", write_layout(mig_agent, None, devices))

    assert (done.returncode, f"GPU 1 {cause}" in done.stderr) == (2, True), done.stderr
    assert (mig_device_ids(mig_agent), mig_agent.status()["state"]) == (before, "ok")


def test_mig_is_turned_off_again_if_the_layout_then_turns_out_not_to_fit(agent, kubelet):
    kubelet.start()
    agent.start(mig_strategy="mixed")

    assert (
        "GPU 0 has no MIG profile 1g.5gb"
        in agent.cli("mig", "apply", write_layout(agent, {"1g.5gb": 1})).stderr
    )

    assert [resource["healthy"] for resource in agent.wait_until_ok()["resources"]] == [8]
    assert "no layout is stored" in agent.cli("mig", "apply").stderr


def test_compute_instances_share_a_gpu_instance_and_mig_can_be_turned_off(mig_agent, kubelet):
    assert (
        mig_agent.cli("mig", "apply", write_layout(mig_agent, {"1c.3g.20gb": 4}, None)).returncode
        == 0
    )

    kubelet.wait_for_healthy({"mig-1c.3g.20gb": 4, "gpu": 1})
    assert len({device["instance"] for device in mig_agent.status()["gpus"][0]["slices"]}) == 2


def test_a_change_that_was_killed_is_visible_and_is_finished_by_the_next_run(mig_agent, kubelet):
    inject(mig_agent, CallFault("hang", "nvmlGpuInstanceCreateComputeInstance"))
    command = [
        *COMMAND,
        "--root",
        mig_agent.root,
        "mig",
        "apply",
        write_layout(mig_agent, BALANCED),
    ]

    def is_halfway():
        return [[i.devices for i in d.instances] for d in mig_agent.host.faults.divisions] == [[()]]

    with subprocess.Popen(command, env=ENVIRONMENT) as process:
        try:
            wait_for("a GPU instance with no compute instance", is_halfway)
        finally:
            process.kill()
    inject(mig_agent)
    assert f"gpunode mig apply (pid {process.pid})" in mig_agent.status()["maintenance"]["reason"]
    mig_agent.ask("resume")
    assert (
        "GPU 0 has MIG on with no MIG devices" in mig_agent.wait_for_problem("mig.differs")["seen"]
    )

    assert mig_agent.cli("mig", "apply").returncode == 0

    kubelet.wait_for_healthy({"mig-1g.5gb": 2, "mig-2g.10gb": 1, "mig-3g.20gb": 3})
    mig_agent.wait_until_ok()


def test_a_failure_on_one_gpu_does_not_affect_the_other(mig_agent, kubelet):
    inject(mig_agent, CallFault("UNKNOWN", "nvmlDeviceCreateGpuInstance*", gpu=0))

    done = mig_agent.cli("mig", "apply", write_layout(mig_agent, BALANCED, {"7g.40gb": 1}))

    assert (done.returncode, "GPU 0: Unknown Error" in done.stderr) == (2, True), done.stderr
    kubelet.wait_for_healthy({"mig-7g.40gb": 1})


def test_a_pending_mig_mode_is_finished_at_boot_with_the_same_uuids_each_time(agent):
    agent.start(mig_strategy="mixed").inject(CallFault("IN_USE", "reset", gpu=0))
    report = json.loads(
        agent.cli("mig", "apply", write_layout(agent, {"3g.40gb": 2}), "--json").stdout
    )
    assert report["reboot_needed"]

    boots = []
    for _ in range(2):
        agent.reboot()
        assert "done: change GPU 0 from MIG off to 2 x 3g.40gb" in agent.cli("prepare").stdout
        boots.append(mig_device_ids(agent.start(mig_strategy="mixed"))[0])

    assert (len(boots[0]), boots[0]) == (2, boots[1])
    assert agent.cli("prepare").stdout == "nothing to do\n"


def test_keep_stores_the_current_layout_and_a_manual_pause_continues_after_a_change(mig_agent):
    assert "store the layout" in mig_agent.cli("mig", "keep").stdout
    assert mig_agent.cli("mig", "apply").stdout == "nothing to change\n"
    mig_agent.ask("pause", seconds=600, reason="by hand")

    assert mig_agent.cli("mig", "apply", write_layout(mig_agent, None)).returncode == 0

    assert mig_agent.status()["maintenance"]["reason"] == "by hand"


def test_a_failed_row_remapping_is_reported_with_mig_on(mig_agent):
    inject(mig_agent, readings=(ReadingOverride("remap_failed", True, gpu=1),))

    assert "GPU 1" in mig_agent.wait_for_problem("memory.remap_failed")["seen"]


def test_at_boot_a_layout_that_does_not_fit_one_gpu_is_restored_on_the_others(agent):
    agent.start(mig_strategy="mixed").cli(
        "mig", "apply", write_layout(agent, *[{"3c.3g.40gb": 2}] * 2)
    )
    agent.reboot(readings=(ReadingOverride("memory_total_bytes", 40 << 30, gpu=0),))

    assert "GPU 0 has no MIG profile 3g.40gb" in agent.cli("prepare").stderr

    assert [*map(len, mig_device_ids(agent.start(mig_strategy="mixed")))][:2] == [0, 2]


def test_mig_devices_of_several_profiles_keep_their_indexes_after_a_reboot(agent):
    def ids_in_order():
        return [device["id"] for device in agent.status()["gpus"][0]["slices"]]

    agent.start(mig_strategy="mixed")
    agent.cli("mig", "apply", write_layout(agent, {"1g.10gb": 2, "3g.40gb": 1}))
    before = wait_for("the MIG devices", ids_in_order)

    agent.reboot()
    agent.cli("prepare")
    agent.start(mig_strategy="mixed")

    assert (len(before), ids_in_order()) == (3, before)


def multiprocessors(agent, position):
    gpu = agent.host.faults.applied_to(agent.host.profile.gpus[position], position)
    return [device.multiprocessors for device in gpu.structure.mig_devices]


def test_each_mig_device_gets_the_most_multiprocessors_that_fit_its_gpu_instance(agent):
    agent.configure()
    agent.cli("prepare")
    file = write_layout(agent, {"1g.20gb": 1, "1g.10gb": 1}, {"1c.3g.40gb": 2}, {"1c.3g.40gb": 3})

    done = agent.cli("mig", "apply", file)

    assert done.returncode == 0, done.stderr
    assert [multiprocessors(agent, index) for index in range(3)] == [
        [26, 16],
        [26, 26],
        [16, 16, 16],
    ]
    assert agent.cli("mig", "apply", file).stdout == "nothing to change\n"

    agent.reboot()
    agent.cli("prepare")
    assert multiprocessors(agent, 0) == [26, 16]


def test_a_gpu_without_the_larger_compute_profile_gets_the_plain_one(agent):
    agent.configure(**SETTINGS)
    agent.cli("prepare")

    done = agent.cli("mig", "apply", write_layout(agent, {"1g.10gb": 2}))

    assert (done.returncode, multiprocessors(agent, 0)) == (0, [16, 16]), done.stderr
