"""The shipped units, under real systemd."""

import json

from lab.node import CONFIG, eventually


def test_systemd_shows_what_is_served(node):
    node.wait_until_served()

    assert "nvidia.com/gpu: 8 of 8 healthy" in node.unit("gpunode", "StatusText")
    assert node.vm.output("systemd-analyze verify --man=no gpunode.service 2>&1") == ""


def test_the_agent_is_confined(node):
    pid = node.unit("gpunode", "MainPID")

    process = node.vm.read(f"/proc/{pid}/status")
    # CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_LEASE and CAP_SYSLOG.
    assert "CapEff:\t000000041000000a" in process
    assert "Seccomp:\t2" in process
    attempt = node.vm.shell(f"nsenter --mount --target {pid} touch /etc/probe", check=False)
    assert "Read-only file system" in attempt.stderr


def test_any_user_may_read_and_only_root_may_change(node):
    assert "nvidia.com/gpu.count=8" in node.vm.output("runuser -u nobody -- gpunode labels")

    attempt = node.vm.shell("runuser -u nobody -- gpunode config reload", check=False)
    assert attempt.returncode == 2
    assert "only root" in attempt.stderr


def test_reload_applies_a_good_file_and_outlives_a_bad_one(node):
    pid, original = node.unit("gpunode", "MainPID"), node.vm.read(CONFIG)
    node.vm.write(CONFIG, "simulate: h100x8\nmetrics:\n  listen: ':9401'\n")
    node.vm.shell("systemctl reload gpunode")
    node.wait_for_status("the new port", lambda status: status["metrics"]["address"] == ":9401")

    node.vm.write(CONFIG, "simulate: h100x8\nmetrics:\n  listne: ':9402'\n")
    assert node.vm.shell("systemctl reload gpunode", check=False).returncode != 0
    assert node.status()["metrics"]["address"] == ":9401"
    node.vm.write(CONFIG, original)
    node.vm.shell("systemctl reload gpunode")

    assert node.unit("gpunode", "MainPID") == pid
    entry = json.loads(
        node.vm.output("journalctl -o json GPUNODE_PROBLEM=config.rejected PRIORITY=4 -n 1")
    )
    assert "config.yaml:3: metrics.listne: unknown key" in entry["MESSAGE"]


def test_the_watchdog_replaces_a_stuck_agent(node):
    pid = node.unit("gpunode", "MainPID")

    node.vm.shell(f"kill -STOP {pid}")
    eventually("a new agent", lambda: node.unit("gpunode", "MainPID") not in ("0", pid))

    node.wait_until_served()
    assert "Watchdog timeout" in node.vm.output("journalctl --unit gpunode")


def test_an_agent_that_cannot_start_says_why_and_is_never_given_up_on(node):
    original = node.vm.read(CONFIG)
    node.vm.write(CONFIG, "log_level: loud\n")
    assert node.vm.shell("systemctl restart gpunode", check=False).returncode != 0
    assert "config.yaml:1: log_level" in node.vm.output("journalctl --unit gpunode")
    assert node.unit("gpunode", "StartLimitIntervalUSec") == "0"
    node.vm.write(CONFIG, original)

    node.wait_until_served()


def test_a_driver_that_arrives_late_gets_its_nodes_despite_the_confinement(node):
    node.vm.shell("gpunode simulate no-driver; rm /dev/nvidia*; systemctl restart gpunode")
    assert "8 NVIDIA GPUs, and the nvidia module is not loaded" in node.unit(
        "gpunode", "StatusText"
    )
    node.wait_for_gpus(0)
    pid = node.unit("gpunode", "MainPID")

    node.vm.shell("gpunode simulate clear")

    node.wait_until_served()
    assert node.unit("gpunode", "MainPID") == pid
