"""The real agent on simulated AMD hosts."""

import json
import os
import signal
import socket
from dataclasses import replace
from operator import itemgetter

import httpx
import pytest

from gpunode.sim.faults import CallFault, Faults, FileChange, Job
from gpunode.sim.profile import dump_profile, load_profile
from helpers.agent import COMMAND, ENVIRONMENT, SETTINGS
from helpers.hosts import profile
from lab.support import run, wait_for

SECOND = "0000:27:00.0"
UNCORRECTED = FileChange("ras/umc_err_count", "ue: 1\nce: 0", gpu=1)


def faults(status):
    return {gpu["id"]: gpu["fault"] for gpu in status["gpus"] if gpu["fault"]}


def wait_for_faults(agent, expected):
    return agent.wait_for(expected, lambda status: status["gpus"] and faults(status) == expected)


def test_the_confined_agent_has_the_nodes_of_a_new_simulation_created_once(agent):
    environment = agent.systemd_environment()

    agent.start(environment=environment, simulate="mi300x-vf").wait_for("GPUs", itemgetter("gpus"))
    prepared = (agent.root / "prepared").read_text()
    agent.stop()
    agent.start(environment=environment, simulate="mi300x-vf").wait_for("GPUs", itemgetter("gpus"))

    assert "to /dev/kfd" in prepared
    assert (agent.root / "prepared").read_text() == prepared


def test_an_agent_that_cannot_have_those_nodes_created_names_the_unit_that_failed(agent):
    environment = ENVIRONMENT | agent.systemd_environment()
    (agent.root / "bin/systemctl").write_text("#!/bin/sh\nexit 1\n")
    agent.configure(simulate="mi300x-vf")

    done = run(*COMMAND, "--root", agent.root, "run", env=environment, check=False)

    assert done.returncode == 2
    assert "gpunode-prepare.service failed: see `journalctl -u" in done.stderr


def test_a_pod_gets_the_allocate_response_of_amds_plugin_or_cdi(agent, kubelet):
    kubelet.start()
    agent.start(simulate="mi300x-vf")
    session = kubelet.watching()

    [reply] = session.allocate(["0000:8b:00.0"])

    assert session.request.resource_name == "amd.com/gpu"
    assert session.healthy == ["0000:83:00.0", "0000:8b:00.0"]
    paths = ["/dev/kfd", "/dev/dri/card9", "/dev/dri/renderD136"]
    assert [(d.host_path, d.container_path, d.permissions) for d in reply.devices] == [
        (path, path, "rw") for path in paths
    ]
    assert [field.name for field, _ in reply.ListFields()] == ["devices"]
    assert [driver["vendor"] for driver in agent.wait_until_ok()["drivers"]] == ["amd"]
    assert len(agent.children) == 1, "no worker for NVML"

    agent.configure(simulate="mi300x-vf", amd={"injection": "cdi"})
    agent.ask("reload")
    [device] = wait_for("CDI", lambda: session.allocate(["0000:8b:00.0"])[0].cdi_devices)
    spec = json.loads((agent.root / "run/cdi/k8s.device-plugin.amd.com-gpu.json").read_text())
    [own] = (entry for entry in spec["devices"] if f"{spec['kind']}={entry['name']}" == device.name)
    edits = spec["containerEdits"], own["containerEdits"]
    assert [node["path"] for edit in edits for node in edit["deviceNodes"]] == paths


def test_one_kill_of_the_worker_withdraws_nothing(agent, kubelet):
    kubelet.start()
    agent.start(simulate="mi300x-vf").wait_until_ok()
    session = kubelet.watching()

    [worker] = agent.children
    os.kill(worker, signal.SIGKILL)
    wait_for("a new worker", lambda: set(agent.children) - {worker})

    assert {device.health for devices in session.lists for device in devices} == {"Healthy"}
    assert agent.status()["problems"] == []


def test_a_driver_that_arrives_late_and_new_partitions_are_advertised(agent, kubelet):
    agent.host.install(profile("mi300x"))
    agent.inject(module_loaded=False)
    kubelet.start()
    agent.start(simulate="mi300x", amd={"naming": "mixed"})
    assert "8 AMD GPUs" in agent.wait_for_problem("driver.module_missing")["seen"]

    agent.inject()
    kubelet.wait_for_healthy({"spx_nps1": 8})

    agent.inject(
        files=(FileChange("partitions", "8", 1), FileChange("current_compute_partition", "CPX", 1))
    )
    kubelet.wait_for_healthy({"spx_nps1": 7, "cpx_nps1": 8})
    assert kubelet.session_of("cpx_nps1").healthy[:2] == [SECOND, "amdgpu_xcp_7"]


def test_an_uncorrectable_error_reaches_every_partition_and_lasts_until_a_reboot(agent, kubelet):
    kubelet.start()
    agent.start(simulate="mi300x-cpx").inject(files=(UNCORRECTED,))
    kubelet.wait_for_healthy({"gpu": 56})
    series = agent.wait_for_series("a scrape", bool)
    assert [sample.value for sample in series.all("gpu_health")] == [1] * 8 + [0] * 8 + [1] * 48

    agent.kill()
    before = kubelet.sessions[-1]
    agent.inject(CallFault("UNKNOWN", gpu=1))  # In a reset, where no count can be read.
    agent.start(simulate="mi300x-cpx")
    first = kubelet.watching(after=before).lists[0]
    assert [device.health for device in first].count("Healthy") == 56

    agent.reboot()
    wait_for_faults(agent.start(simulate="mi300x-cpx"), {})


@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        (Faults(calls=(CallFault("hang", gpu=1),)), "gpu.unreadable"),
        (Faults(calls=(CallFault("GPU_IS_LOST", gpu=1),)), "gpu.no_compute"),
        (Faults(calls=(CallFault("UNKNOWN", gpu=1),)), "gpu.unreadable"),
        (Faults(unlisted=(1,)), "gpu.unbound"),
        (Faults(removed=(1,)), "gpu.missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failing_gpu_affects_no_other_and_recovers(agent, kubelet, trouble, code):
    kubelet.start()
    agent.start(simulate="mi300x-cpx")
    session = kubelet.watching()

    agent.host.inject(trouble)

    status = wait_for_faults(agent, {SECOND: code})
    assert [gpu["index"] for gpu in status["gpus"]] == list(range(8))
    kubelet.wait_for_healthy({"gpu": 56})
    assert len(session.lists[-1]) == 64
    assert session.allocate(session.prefer(session.healthy, 9))[0].devices
    agent.inject()
    kubelet.wait_for_healthy({"gpu": 64})


def test_a_ring_timeout_is_counted_and_a_failed_reset_withdraws(agent):
    agent.start(simulate="mi300x")

    for fault, gpu in (("ring-timeout", "0"), ("reset-failed", "1")):
        assert agent.cli("simulate", fault, "--gpu", gpu).returncode == 0

    wait_for_faults(agent, {SECOND: "amdgpu.reset_failed"})
    assert agent.ask("explain", gpu="0")["event_counts"] == {"amdgpu.ring_timeout": 1}
    assert agent.ask("explain", gpu=SECOND)["event_counts"] == {"amdgpu.reset_failed": 1}


def test_a_fault_from_before_the_first_start_finds_its_gpu_and_leaves_with_the_card(agent):
    agent.host.install(profile("mi300x"))
    agent.host.log_amdgpu(1, "Saved bad pages 130 reaches threshold value 128")
    wait_for_faults(agent.start(simulate="mi300x"), {SECOND: "ras.page_limit"})
    agent.reboot()
    wait_for_faults(agent.start(simulate="mi300x"), {SECOND: "ras.page_limit"})

    agent.reboot(replaced=(1,))

    wait_for_faults(agent.start(simulate="mi300x"), {})
    assert "took its place" in agent.cli("events").stdout


def test_a_cards_faults_follow_it_to_another_slot(agent, root):
    host = profile("mi300x")
    (root / "host.yaml").write_text(text := dump_profile(host))
    agent.start(simulate=str(root / "host.yaml")).ask("quarantine", gpus=[SECOND], reason="slow")
    agent.reboot()
    (root / "host.yaml").write_text(text.replace(SECOND, "0000:28:00.0"))

    agent.start(simulate=str(root / "host.yaml"))

    assert len(wait_for_faults(agent, {"0000:28:00.0": "gpu.quarantined"})["gpus"]) == 8


def test_a_mode_that_the_driver_cannot_tell_withdraws_nothing(agent):
    agent.host.install(profile("mi300x"))
    agent.inject(files=(FileChange("current_compute_partition", "UNKNOWN", 1),))

    [resource] = agent.start(simulate="mi300x").status()["resources"]

    assert resource["healthy"] == 8


def test_a_restart_during_a_reset_advertises_no_partition_as_a_whole_gpu(agent):
    settings = {"simulate": "mi300x-cpx", "amd": {"naming": "mixed"}}
    agent.start(**settings).stop()
    agent.inject(CallFault("UNKNOWN", gpu=1))

    [resource] = agent.start(**settings).status()["resources"]

    assert (resource["name"], resource["healthy"], resource["total"]) == (
        "amd.com/cpx_nps4",
        56,
        64,
    )


def test_the_boards_memory_in_use_appears_once_where_partitions_have_no_count(agent):
    series = agent.start(simulate="mi300x-cpx").wait_for_series("a scrape", bool)

    assert [len(series.all(f"gpu_{part}_vram")) for part in ("total", "used")] == [64, 8]


def test_both_vendors_are_advertised_side_by_side(agent, kubelet):
    kubelet.start()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        second = f"127.0.0.1:{spare.getsockname()[1]}"
    metrics = SETTINGS["metrics"] | {"also_listen": second, "amd_prefix": "amd_"}
    status = agent.start(simulate="two-vendors", metrics=metrics).wait_until_ok()
    assert {item["name"]: item["healthy"] for item in status["resources"]} == {
        "nvidia.com/gpu": 1,
        "amd.com/gpu": 1,
    }
    assert agent.ask("labels").keys() >= {"nvidia.com/gpu.product", "amd.com/gpu.product-name"}
    text = httpx.get(f"http://{second}/metrics", trust_env=False, timeout=30).text
    assert ("\namd_gpu_power_usage{" in text, "\nDCGM_FI_DEV_POWER_USAGE{" in text) == (True, True)
    assert "\namd0  Radeon" in agent.cli("status").stdout
    assert [agent.ask("explain", gpu=name)["product"] for name in ("0", "amd0")] == [
        "Tesla T4",
        "Radeon RX 7900 XTX",
    ]

    agent.inject(CallFault("UNKNOWN", "nvml*", gpu=0))

    agent.wait_for("NVIDIA's alone", lambda s: [g["healthy"] for g in s["gpus"]] == [False, True])


def test_an_nvidia_host_reports_nothing_about_amd(agent):
    status = agent.start().status()

    assert [driver["vendor"] for driver in status["drivers"]] == ["nvidia"]
    assert "amd" not in agent.http().text


def test_mps_is_refused_with_its_reason(agent):
    agent.start(simulate="radeon", pools=[{"replicas": 2, "sharing": "mps"}])

    assert "its vendor has no MPS" in agent.wait_for_problem("mps.refused")["seen"]


def test_who_finds_a_process_on_its_partition(agent, scratch_host):
    scratch_host.add_process(10, "trainer", "/dev/kfd", "/dev/dri/renderD139")
    scratch_host.add_process(11, "viewer", "/dev/dri/renderD128")
    agent.start(simulate="mi300x-cpx").inject(jobs=(Job(10, gpu=1, instance=3),))

    gpus = json.loads(agent.cli("who", "--json").stdout)["gpus"]

    assert [
        (gpu["index"], claim["slice"]["index"], process["name"], process["memory_bytes"])
        for gpu in gpus
        for claim in gpu["claims"]
        for process in claim["processes"]
    ] == [(0, 0, "viewer", None), (1, 3, "trainer", 1 << 30)]


@pytest.mark.parametrize("name", ["mi300x-cpx", "two-vendors"])
def test_a_capture_behaves_like_the_host_it_came_from(agent, root, name):
    def seen():
        series = agent.wait_for_series("a scrape", bool)
        of_amd = [sample for sample in series.samples if sample.name.startswith(("gpu_", "pcie_"))]
        return sorted(map(str, of_amd)), {
            k: v for k, v in agent.ask("labels").items() if "amd" in k
        }

    capture = root / "capture.yaml"
    agent.start(simulate=name)
    assert agent.cli("capture", "--output", capture).returncode == 0
    original = seen()
    agent.stop()

    agent.start(simulate=str(capture))

    assert seen() == original
    assert bool(load_profile(capture).amd.gpus[0].table_bytes) == (name == "mi300x-cpx")


def test_a_profile_cannot_write_outside_its_gpu(agent, root):
    radeon = profile("radeon")
    gpus = (replace(radeon.amd.gpus[0], files={"../../x": "1"}),)
    (root / "odd.yaml").write_text(
        dump_profile(replace(radeon, amd=replace(radeon.amd, gpus=gpus)))
    )
    agent.configure(simulate=str(root / "odd.yaml"))

    assert "'../../x' cannot be a file of a GPU" in agent.cli("config", "check").stderr
