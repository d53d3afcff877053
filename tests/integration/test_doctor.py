"""`gpunode doctor` as a process, on a simulated driver."""

import json
import os
import socket
import time
from pathlib import Path

import pytest

from gpunode.sim.faults import CallFault
from gpunode.sim.profile import find_profile
from helpers.tools import need_root
from lab.cluster import kubeconfig
from lab.pki import Authority

DRIVER_STAGES = ("pci", "module", "library", "devices", "fabric")


def examine(agent, *options):
    done = agent.cli("doctor", "--json", "--timeout=100", *options)
    assert done.stderr == ""
    return json.loads(done.stdout)


def findings(agent, *options, links=DRIVER_STAGES):
    return {f["id"]: f for f in examine(agent, *options)["findings"] if f["link"] in links}


def edited_profile(root, old, new):
    (root / "profile.yaml").write_text(find_profile("h100x8").read_text().replace(old, new))
    return str(root / "profile.yaml")


def test_it_checks_the_stages_in_order_and_changes_nothing_where_no_agent_has_run(agent, root):
    agent.configure()
    before = sorted(root.rglob("*"))

    report = examine(agent, "--expected-gpus=8", "--minimum-driver=550.90")

    assert sorted(root.rglob("*")) == before
    assert [(link["name"], link["state"], link["facts"]) for link in report["links"][:5]] == [
        ("pci", "ok", ["8 x 10de:2330"]),
        ("module", "ok", ["nvidia 550.163.01"]),
        ("library", "ok", ["NVML lists 8 GPUs: NVIDIA H100 80GB HBM3"]),
        ("devices", "ok", ["GPU and UVM nodes are in place"]),
        ("fabric", "ok", ["every GPU has joined"]),
    ]
    assert (report["state"], report["first_broken"], report["simulated"]) == (
        "fault",
        "agent",
        True,
    )


def test_the_text_leads_with_the_first_broken_stage(agent):
    agent.configure()

    shown = agent.cli("doctor", "--expected-gpus=9", "--minimum-driver=570")

    headline, _, first, seen, why, fix = shown.stdout.splitlines()[:6]
    assert headline.endswith(": broken at pci  (simulated GPUs)")
    assert first == "fault hardware.too_few"
    assert "8 GPUs for this host, of 9 expected: 0000:18:00.0, " in seen
    assert (why.split()[0], fix.split()[:2]) == ("why", ["fix", "lspci"])
    assert "fault driver.too_old" in shown.stdout
    assert shown.returncode == 2


def test_a_passed_through_gpu_is_a_note_and_no_fault(agent, scratch_host):
    scratch_host.add_card(0x18, driver="vfio-pci")

    found = findings(agent)

    assert {name: problem["severity"] for name, problem in found.items()} == {
        "hardware.passed_through": "note",
        "hardware.too_few": "warning",
    }


def test_with_the_agent_stopped_it_sees_a_lost_gpu_and_missing_uvm_nodes(agent, root, scratch_host):
    agent.start().stop()
    scratch_host.script("gpunode", "")
    agent.inject(CallFault("GPU_IS_LOST", "nvmlDeviceGetMemory*", 3))
    (root / "dev/nvidia-uvm").unlink()
    (root / "dev/char/120:255").unlink()

    found = findings(agent, links=(*DRIVER_STAGES, "agent"))

    assert "GPU 3 at 0000:5d:00.0" in found["gpu.unreadable"]["seen"]
    assert found["devices.missing"]["seen"].endswith(": /dev/nvidia-uvm")
    assert found["devices.missing"]["fix"] == "gpunode prepare"
    assert found["devices.unlinked"]["seen"].endswith("/dev/nvidiactl")
    assert "agent.stopped" in found
    assert not (root / "dev/nvidia-uvm").exists()


def test_without_cdi_it_says_what_an_image_with_an_old_compat_libcuda_needs(agent):
    agent.start().wait_for("the reply", lambda status: status["resources"])

    note = findings(agent, links=["agent"])["injection.no_hooks"]

    assert note["severity"] == "note"
    assert "/usr/local/nvidia/lib64 first" in note["fix"]


@pytest.mark.parametrize(
    ("group", "mode", "expected"),
    [(0, 0o666, []), (44, 0o660, ["devices.gpu_group"]), (0, 0o660, ["devices.root_only"])],
)
def test_it_says_who_may_open_the_device_nodes(agent, root, group, mode, expected):
    need_root()
    agent.start().stop()
    os.chown(root / "dev/nvidiactl", 0, group)
    (root / "dev/nvidiactl").chmod(mode)

    assert list(findings(agent)) == expected


def test_one_cause_is_one_problem(agent, root):
    agent.start().stop()
    (root / "dev/nvidia-uvm").unlink()

    report = examine(agent)

    assert [f["id"] for f in report["findings"] if f["link"] in DRIVER_STAGES] == [
        "devices.missing"
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("persistence_mode: true", "persistence_mode: false", "driver.persistence_off"),
        ("fabric_state: 3", "fabric_state: 2", "fabric.not_ready"),
        ("fabric_status: 0", "fabric_status: 999", "fabric.not_ready"),
        ("fabric_state: 3", "fabric_state: 0", None),
    ],
)
def test_what_only_nvml_knows(agent, root, old, new, expected):
    agent.configure(simulate=edited_profile(root, old, new))

    assert list(findings(agent)) == ([expected] if expected else [])


def test_a_gb200_outside_its_fabric_is_not_told_to_install_fabric_manager(agent, root):
    profile = Path(edited_profile(root, "fabric_state: 3", "fabric_state: 2"))
    profile.write_text(profile.read_text().replace('"0x2330"', '"0x2941"'))
    agent.configure(simulate=str(profile))

    assert "NMX Controller" in findings(agent)["fabric.not_ready"]["fix"]


def test_it_ends_within_ten_seconds_with_nvml_hung_and_the_api_server_silent(agent, scratch_host):
    agent.start().stop()
    agent.configure(node={})
    agent.inject(CallFault("hang"))
    authority = Authority()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = f"https://127.0.0.1:{silent.getsockname()[1]}"
        scratch_host.write("/key.pem", authority.issue_node("gpu-1"))
        config = kubeconfig(server, authority.certificate, "/key.pem")
        scratch_host.write("/etc/kubernetes/kubelet.conf", config)

        started = time.monotonic()
        report = json.loads(agent.cli("doctor", "--json").stdout)
        seconds = time.monotonic() - started

    states = {link["name"]: link["state"] for link in report["links"]}
    assert seconds < 10
    assert (states["module"], states["library"], states["node"]) == ("ok", "unchecked", "unchecked")


def test_it_passes_on_what_only_the_running_agent_knows(agent):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        agent.start(metrics={"listen": f"127.0.0.1:{taken.getsockname()[1]}"})
        agent.wait_for_problem("metrics.cannot_listen")

        found = findings(agent, links=["agent"])
        assert list(found) == ["metrics.cannot_listen", "injection.no_hooks"]


def test_a_bad_configuration_is_a_problem_and_the_rest_is_still_checked(agent, scratch_host):
    scratch_host.add_card(0x18)
    agent.configure(simulate=None, metric={})

    found = findings(agent, links=("module", "agent"))

    assert "did you mean metrics?" in found["config.invalid"]["seen"]
    assert "driver.module_missing" in found


@pytest.mark.parametrize(
    ("name", "is_listening", "conflicts"),
    [
        ("nvidia-gpu.sock", True, True),
        ("nvidia-gpu.sock", False, False),
        ("rdma-shared.sock", True, False),
        ("gpunode-nvidia.com_gpu.sock", True, False),
    ],
)
def test_only_a_live_plugin_for_the_same_gpus_conflicts(agent, root, name, is_listening, conflicts):
    directory = root / "var/lib/kubelet/device-plugins"
    directory.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as plugin:
        plugin.bind(str(directory / name))
        if is_listening:
            plugin.listen()

        assert ("kubelet.rival_plugin" in findings(agent, links=["kubelet"])) == conflicts
