"""`gpunode mig`, through pynvml on simulated GPUs, beside the real agent."""

import json
import subprocess
from dataclasses import replace

import pytest

from gpunode.sim.faults import CallFault, Job, Reading
from helpers.agent import COMMAND, ENVIRONMENT
from lab.support import wait_for

HALVES = {"3g.20gb": 2}
BALANCED = {"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}
SETTINGS = {"simulate": "a100-halves", "mig_strategy": "mixed"}


def layout(agent, *divisions):
    """One for each GPU from the first on. None is MIG off."""
    entries = [
        {"devices": [index], "mig-enabled": devices is not None, "mig-devices": devices or {}}
        for index, devices in enumerate(divisions)
    ]
    path = agent.root / "layouts.yaml"
    path.write_text(json.dumps({"version": "v1", "mig-configs": {"wanted": entries}}))
    return path


def slices(agent):
    return [sorted(each["id"] for each in gpu["slices"]) for gpu in agent.status()["gpus"]]


def inject(agent, *calls, **faults):
    agent.host.inject(replace(agent.host.faults, calls=calls, **faults))


@pytest.fixture
def halves(agent, kubelet):
    kubelet.start()
    agent.start(**SETTINGS).wait_until_ok()
    return agent


def test_only_the_gpu_that_differs_changes_and_all_consumers_follow(halves, kubelet):
    before, file = slices(halves), layout(halves, HALVES, BALANCED)
    kubelet.run_pod("team/trainer", "nvidia.com/mig-3g.20gb", before[0][:1])
    planned = halves.cli("mig", "plan", file).stdout
    assert (
        planned == "would change GPU 1 from 2 x 3g.20gb to 2 x 1g.5gb, 1 x 2g.10gb, 1 x 3g.20gb\n"
    )
    assert slices(halves) == before

    done = halves.cli("mig", "apply", file, "wanted")

    assert (done.returncode, done.stdout) == (0, planned.replace("would", "done:")), done.stderr
    kubelet.wait_for_healthy({"mig-1g.5gb": 2, "mig-2g.10gb": 1, "mig-3g.20gb": 3})
    assert slices(halves)[0] == before[0]
    assert halves.ask("labels")["nvidia.com/mig-1g.5gb.count"] == "2"
    spec = (halves.root / "run/cdi/k8s.device-plugin.nvidia.com-gpu.json").read_text()
    assert [each in spec for each in slices(halves)[1] + before[1]] == [True] * 4 + [False] * 2
    assert halves.cli("mig", "apply", file).stdout == "nothing to change\n"


def test_a_busy_gpu_is_refused_with_the_names_of_its_users(halves, kubelet):
    before, file = slices(halves), layout(halves, HALVES, None)
    kubelet.run_pod("team/trainer", "nvidia.com/mig-3g.20gb", before[1][:1])
    assert json.loads(halves.cli("mig", "plan", file, "--json").stdout)["pods"] == ["team/trainer"]
    assert "in use by team/trainer" in halves.cli("mig", "apply", file).stderr

    kubelet.pods.clear()
    inject(halves, jobs=(Job(4242, 1, 1),))
    assert "(pid 4242)" in halves.cli("mig", "apply", file).stderr
    assert slices(halves) == before


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        ({"3g.20gb": 2, "1g.5gb": 1}, "has no room for"),
        ({"1g.5gb": 8}, "has no room for"),
        ({"1g.5gb+me": 2}, "has no room for"),
        ({"3g.40gb": 1}, "has no 3g.40gb; it has 1g.5gb, 2g.10gb, 3g.20gb"),
    ],
)
def test_an_impossible_layout_changes_nothing(halves, devices, cause):
    before = slices(halves)

    done = halves.cli("mig", "apply", layout(halves, None, devices))

    assert (done.returncode, f"GPU 1 {cause}" in done.stderr) == (2, True), done.stderr
    assert (slices(halves), halves.status()["state"]) == (before, "ok")


def test_what_shows_as_impossible_once_mig_is_on_is_taken_back(agent, kubelet):
    kubelet.start()
    agent.start(mig_strategy="mixed")

    assert "GPU 0 has no 1g.5gb" in agent.cli("mig", "apply", layout(agent, {"1g.5gb": 1})).stderr

    assert [each["healthy"] for each in agent.wait_until_ok()["resources"]] == [8]
    assert "no layout is stored" in agent.cli("mig", "apply").stderr


def test_compute_instances_share_a_gpu_instance_and_mig_goes_off_again(halves, kubelet):
    assert halves.cli("mig", "apply", layout(halves, {"1c.3g.20gb": 4}, None)).returncode == 0

    kubelet.wait_for_healthy({"mig-1c.3g.20gb": 4, "gpu": 1})
    assert len({each["instance"] for each in halves.status()["gpus"][0]["slices"]}) == 2


def test_a_change_that_was_killed_is_visible_and_is_finished_by_the_next_run(halves, kubelet):
    inject(halves, CallFault("hang", "nvmlGpuInstanceCreateComputeInstance"))
    command = [*COMMAND, "--root", halves.root, "mig", "apply", layout(halves, BALANCED)]

    def is_halfway():
        return [[i.devices for i in d.instances] for d in halves.host.faults.divisions] == [[()]]

    with subprocess.Popen(command, env=ENVIRONMENT) as process:
        try:
            wait_for("an instance with nothing in it", is_halfway)
        finally:
            process.kill()
    inject(halves)
    assert f"gpunode mig apply (pid {process.pid})" in halves.status()["maintenance"]["reason"]
    halves.ask("resume")
    assert "GPU 0 has MIG on, with no slices" in halves.wait_for_problem("mig.differs")["seen"]

    assert halves.cli("mig", "apply").returncode == 0

    kubelet.wait_for_healthy({"mig-1g.5gb": 2, "mig-2g.10gb": 1, "mig-3g.20gb": 3})
    halves.wait_until_ok()


def test_one_gpus_failure_stays_with_it(halves, kubelet):
    inject(halves, CallFault("UNKNOWN", "nvmlDeviceCreateGpuInstance*", gpu=0))

    done = halves.cli("mig", "apply", layout(halves, BALANCED, {"7g.40gb": 1}))

    assert (done.returncode, "GPU 0: Unknown Error" in done.stderr) == (2, True), done.stderr
    kubelet.wait_for_healthy({"mig-7g.40gb": 1})


def test_a_mode_that_waits_for_a_reset_is_finished_at_boot_with_the_same_ids_each_time(agent):
    agent.start(mig_strategy="mixed").inject(CallFault("IN_USE", "reset", gpu=0))
    report = json.loads(agent.cli("mig", "apply", layout(agent, {"3g.40gb": 2}), "--json").stdout)
    assert report["reboot_needed"]

    boots = []
    for _ in range(2):
        agent.reboot()
        assert "done: change GPU 0 from MIG off to 2 x 3g.40gb" in agent.cli("prepare").stdout
        boots.append(slices(agent.start(mig_strategy="mixed"))[0])

    assert (len(boots[0]), boots[0]) == (2, boots[1])
    assert agent.cli("prepare").stdout == "nothing to do\n"


def test_keep_takes_what_is_there_and_a_pause_by_hand_outlasts_a_change(halves):
    assert "remember the layout" in halves.cli("mig", "keep").stdout
    assert halves.cli("mig", "apply").stdout == "nothing to change\n"
    halves.ask("pause", seconds=600, reason="by hand")

    assert halves.cli("mig", "apply", layout(halves, None)).returncode == 0

    assert halves.status()["maintenance"]["reason"] == "by hand"


def test_a_failed_remapping_shows_with_mig_on(halves):
    inject(halves, readings=(Reading("remap_failed", True, gpu=1),))

    assert "GPU 1" in halves.wait_for_problem("memory.remap_failed")["seen"]


def test_at_boot_a_gpu_that_no_longer_fits_costs_the_others_nothing(agent):
    agent.start(mig_strategy="mixed").cli("mig", "apply", layout(agent, *[{"3c.3g.40gb": 2}] * 2))
    agent.reboot(readings=(Reading("memory_total_bytes", 40 << 30, gpu=0),))

    assert "GPU 0 has no 3g.40gb" in agent.cli("prepare").stderr

    assert [*map(len, slices(agent.start(mig_strategy="mixed")))][:2] == [0, 2]


def test_slices_of_several_shapes_keep_their_indexes_over_a_reboot(agent):
    def in_order():
        return [each["id"] for each in agent.status()["gpus"][0]["slices"]]

    agent.start(mig_strategy="mixed")
    agent.cli("mig", "apply", layout(agent, {"1g.10gb": 2, "3g.40gb": 1}))
    before = wait_for("the slices", in_order)

    agent.reboot()
    agent.cli("prepare")
    agent.start(mig_strategy="mixed")

    assert (len(before), in_order()) == (3, before)


def multiprocessors(agent, position):
    gpu = agent.host.faults.applied_to(agent.host.profile.gpus[position], position)
    return [device.multiprocessors for device in gpu.structure.mig_devices]


def test_each_slice_gets_the_most_multiprocessors_that_its_instance_has_room_for(agent):
    agent.configure()
    agent.cli("prepare")
    file = layout(agent, {"1g.20gb": 1, "1g.10gb": 1}, {"1c.3g.40gb": 2}, {"1c.3g.40gb": 3})

    done = agent.cli("mig", "apply", file)

    assert done.returncode == 0, done.stderr
    assert [multiprocessors(agent, at) for at in range(3)] == [[26, 16], [26, 26], [16, 16, 16]]
    assert agent.cli("mig", "apply", file).stdout == "nothing to change\n"

    agent.reboot()
    agent.cli("prepare")
    assert multiprocessors(agent, 0) == [26, 16]


def test_a_gpu_without_the_larger_compute_profile_gets_the_plain_one(agent):
    agent.configure(**SETTINGS)
    agent.cli("prepare")

    done = agent.cli("mig", "apply", layout(agent, {"1g.10gb": 2}))

    assert (done.returncode, multiprocessors(agent, 0)) == (0, [16, 16]), done.stderr
