"""The output and exit codes of the commands, run as processes."""

import json
import re
from dataclasses import replace

import pytest

from gpunode.sim.files import bridges_above
from gpunode.sim.profile import find_profile, load_profile


def test_the_exit_code_of_status_is_that_of_the_most_severe_problem(agent, kubelet):
    waiting = agent.start().cli("status")
    assert (waiting.returncode, "kubelet.absent" in waiting.stdout) == (1, True)

    kubelet.start()
    agent.wait_until_ok()
    fine = agent.cli("status", "--json")
    assert fine.returncode == 0
    assert json.loads(fine.stdout)["resources"] == [
        {
            "name": "nvidia.com/gpu",
            "vendor": "nvidia",
            "total": 8,
            "healthy": 8,
            "leaving": 0,
            "sharing": ["none"],
            "reply": "direct",
            "kubelet_connected": True,
            "node_allocatable": None,
        }
    ]

    agent.cli("simulate", "lost", "--gpu", "5")
    agent.wait_for_problem("gpu.unreadable")
    faulty = agent.cli("status")
    assert (faulty.returncode, "GPU 5 at 0000:ab:00.0: GPU is lost" in faulty.stdout) == (2, True)


def test_labels_are_the_same_as_lines_and_as_json(agent):
    lines = agent.start(simulate="t4").cli("labels").stdout.splitlines()
    assert "nvidia.com/gpu.product=Tesla-T4" in lines
    assert dict(line.split("=") for line in lines) == json.loads(
        agent.cli("labels", "--json").stdout
    )


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("status", 3, "the agent does not answer"),
        ("statsu", 64, "No such command"),
        ("simulate no-driver --gpu 1", 64, "takes no --gpu"),
        ("simulate xid 79", 64, "needs --gpu"),
        ("simulate xid --gpu 0", 64, "takes a number"),
        ("explain 0", 3, "the agent does not answer"),
        ("quarantine 0", 64, "--reason"),
        ("release --reason why", 64, "or give --all"),
        ("pause --for 10", 64, "such as 90s, 30m or 1h30m"),
        ("pause --for 8d", 64, "from 1s to 7d"),
        ("simulate lost", 2, "no simulation runs here"),
        ("run --config /nonexistent.yaml", 2, "/nonexistent.yaml: cannot be read"),
        ("config check /", 2, "/: cannot be read: Is a directory"),
        ("demo --profile h200", 2, "there are a100-halves, "),
    ],
)
def test_an_error_has_its_exit_code_and_no_traceback(agent, arguments, code, words):
    done = agent.cli(*arguments.split())
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (
        code,
        True,
        False,
    )


def test_a_dry_run_of_prepare_writes_nothing_even_when_simulating(agent, root):
    agent.configure()
    assert agent.cli("prepare", "--dry-run").returncode == 0
    assert [path.name for path in root.iterdir()] == ["etc"]


def test_config_check_explains_each_mistake(agent):
    assert "absent, so the defaults apply" in agent.cli("config", "check").stdout

    agent.configure(simulate="h200")
    assert "config.yaml: simulate: no profile is named" in agent.cli("config", "check").stderr

    agent.configure(health={"rules": [{"code": "thermal.slow", "withdraw": True}]})
    assert "did you mean thermal.slowdown?" in agent.cli("config", "check").stderr

    agent.config_file.write_text("# A comment.\nlog_levle: debug\n")
    done = agent.cli("config", "check", agent.config_file, "--json")
    mistake = f"{agent.config_file}:2: log_levle: unknown key; did you mean log_level?"
    assert (done.returncode, json.loads(done.stdout)) == (2, {"valid": False, "errors": [mistake]})


@pytest.mark.parametrize("name", ["h100x8", "t4", "a100-mig", "bridged"])
def test_a_capture_holds_the_whole_host_and_can_be_simulated(agent, root, name):
    capture = root / "capture.yaml"
    assert agent.start(simulate=name).cli("capture", "--output", capture).returncode == 0
    gpus = agent.status()["gpus"]

    original = load_profile(find_profile(name))
    placed = (
        # Only the capture has each instance's memory, which the profile leaves to be worked out.
        replace(
            gpu,
            pci=replace(gpu.pci, bridges=bridges_above(gpu.pci)),
            meters=replace(gpu.meters, instances=captured.meters.instances),
        )
        for gpu, captured in zip(original.gpus, load_profile(capture).gpus, strict=True)
    )
    assert load_profile(capture) == replace(
        original, origin=load_profile(capture).origin, gpus=tuple(placed)
    )
    assert load_profile(capture).origin.startswith("captured from a simulation")
    agent.stop()
    assert agent.start(simulate=str(capture)).status()["gpus"] == gpus


def test_a_capture_can_be_anonymous_and_overwrites_nothing(agent):
    [first, *_] = agent.start().status()["gpus"]
    text = agent.cli("capture", "--anonymise").stdout
    assert first["product"] in text
    assert first["id"] not in text
    assert first["serial"] not in text

    assert "File exists" in agent.cli("capture", "--output", agent.config_file).stderr


def test_the_demo_shows_gpus_a_pod_labels_and_metrics(agent):
    done = agent.cli("demo")

    assert (done.returncode, done.stderr) == (0, "")
    for shown in ("nvidia.com/gpu: 8", ": nvidia2\n", "gpu.count=8", "DCGM_FI_DEV"):
        assert shown in done.stdout
    assert re.search(
        r"(?s)gpu: 7\n.*fault xid.48.*gpu: 8\n.*pod default/pod-1.*recovered", done.stdout
    )
