"""Health in the running agent: from the simulated driver to kubelet, over kills and reboots."""

import json
import os
import random
import re
import signal
import time

import grpc
import pytest

from gpunode.health.store import LedgerStore
from gpunode.sim.events import QueuedXid, enqueue
from gpunode.sim.faults import CallFault, ReadingOverride
from gpunode.util.root import Root
from lab.support import start_time, wait_for

LEDGER = "/var/lib/gpunode/health-simulated-h100x8.json"


def unhealthy(devices):
    return [index for index, device in enumerate(devices) if device.health != "Healthy"]


def wait_for_unhealthy(session, *indexes, timeout=30):
    wait_for(
        f"GPUs {indexes} and no others to be Unhealthy",
        lambda: unhealthy(session.lists[-1]) == [*indexes],
        timeout,
    )


@pytest.fixture
def session(agent, kubelet):
    kubelet.start()
    agent.start()
    return kubelet.watching()


def test_each_kind_of_event_reaches_kubelet_without_waiting_for_a_poll(agent, kubelet):
    kubelet.start()
    agent.start(poll_interval_seconds=10)
    session = kubelet.watching()
    triggers = [
        lambda: agent.inject(CallFault("GPU_IS_LOST", gpu=0)),
        lambda: agent.host.raise_xid(1, 48, channels=["nvml"]),
        lambda: agent.host.raise_xid(2, 79, channels=["log"]),
        lambda: agent.host.raise_pcie_error(3),
    ]
    for index, trigger in enumerate(triggers):
        trigger()
        wait_for_unhealthy(session, *range(index + 1), timeout=5)

    assert session.allocate(session.prefer(session.healthy, 4))
    faults = [gpu["fault"] for gpu in agent.status()["gpus"]][:4]
    assert faults == ["gpu.unreadable", "xid.48", "xid.79", "pcie.fatal"]


def test_the_first_list_after_a_kill_at_any_instant_carries_every_fault_shown(
    agent, kubelet, session
):
    pauses = random.Random(4)
    for gpu in range(4):
        agent.host.raise_xid(gpu, 48, channels=["nvml"])
        wait_for("the fault", lambda s=session, gpu=gpu: gpu in unhealthy(s.lists[-1]), interval=0)
        time.sleep(pauses.choice([0, 0.001, 0.003]))
        agent.kill()

        agent.start()
        session = kubelet.watching(session)
        assert unhealthy(session.lists[0]) == list(range(gpu + 1))
    assert agent.wait_for("no damage", lambda s: {p["id"] for p in s["problems"]} == {"xid.48"})

    kubelet.stop()
    kubelet.start()
    assert unhealthy(kubelet.watching(session).lists[0]) == [0, 1, 2, 3]


def test_a_reboot_clears_an_xid_and_not_wear_a_quarantine_or_a_missing_gpu(agent, kubelet, session):
    agent.host.raise_xid(0, 48)
    agent.inject(readings=(ReadingOverride("remap_failed", True, gpu=1),))
    assert agent.cli("quarantine", "0000000000102", "--reason", "slow").returncode == 0
    wait_for_unhealthy(session, 0, 1, 2)

    agent.reboot(removed=(7,))
    agent.start()

    assert unhealthy(kubelet.watching(session).lists[0]) == [1, 2, 7]


def test_a_ledger_that_is_damaged_in_both_places_is_rebuilt(agent, kubelet, session, root):
    agent.host.raise_xid(5, 79)
    wait_for_unhealthy(session, 5)
    agent.stop()
    store = LedgerStore(Root(root), LEDGER)
    for path in (store.path, store.copy):
        path.write_text("{")

    agent.start()

    assert unhealthy(kubelet.watching(session).lists[0]) == [5]
    assert f"{LEDGER}.damaged" in agent.wait_for_problem("ledger.damaged")["seen"]


def test_explain_events_status_and_metrics_agree(agent, session):
    agent.host.raise_xid(4, 31)
    agent.host.raise_xid(4, 119)
    wait_for(
        "the process",
        lambda: [event["process"] for event in agent.ask("events")] == ["trainer (pid 4242)"] * 2,
    )

    explained = agent.cli("explain", "0000:9a:00.0", "--json")
    explanation, history = (
        json.loads(explained.stdout),
        json.loads(agent.cli("events", "4", "--json").stdout),
    )
    assert (explained.returncode, explanation["state"], explanation["history"]) == (
        2,
        "withdrawn",
        history,
    )
    assert explanation["verdicts"] == agent.status()["gpus"][4]["verdicts"]
    assert explanation["verdicts"][0]["fix"] == history[1]["next_step"]
    assert "Blame: driver. Action: reset." in agent.cli("explain", "4").stdout
    assert (agent.cli("explain", "3").returncode, agent.cli("events", "3").stdout) == (
        0,
        "nothing has happened\n",
    )

    metrics = agent.http().text
    assert "# TYPE gpunode_gpu_events_total counter" in metrics
    assert re.search(r'gpunode_gpu_events_total\{code="xid.31",gpu="4",.*\} 1.0', metrics)
    assert 'gpunode_gpu_verdict{action="reset",blame="driver",code="xid.119",gpu="4"' in metrics

    released = agent.cli("release", "4", "--reason", "reset by hand")
    assert (released.returncode, released.stdout) == (
        0,
        "done: release GPU 4 at 0000:9a:00.0 from xid.119\n",
    )
    wait_for_unhealthy(session)


def test_escape_sequences_from_the_log_or_an_operator_are_not_printed(agent, session):
    agent.host.log("NVRM: Xid (PCI:0000:18:00): 48, pid=1, name=\x1b[2J, \x1b]0;title\x07")
    agent.cli("quarantine", "0", "--reason", "\x1b[31m")
    wait_for("both", lambda: len(agent.ask("events")) == 2)

    for command in (["explain", "0"], ["events"], ["status"]):
        assert "?[" in (shown := agent.cli(*command).stdout)
        assert "\x1b" not in shown + agent.log


def test_a_pause_ends_the_worker_and_nothing_brings_the_driver_back(agent, kubelet, session, root):
    [worker] = agent.children

    paused = agent.cli("pause", "--for", "1h30m", "--reason", "new driver")

    assert (paused.returncode, start_time(worker), agent.children) == (0, None, [])
    wait_for_unhealthy(session, *range(8))
    (root / "dev/nvidiactl").unlink()
    agent.stop()
    assert "paused" in agent.cli("prepare").stdout
    agent.start()
    session = kubelet.watching(session)
    assert (agent.children, (root / "dev/nvidiactl").exists(), session.healthy) == ([], False, [])
    assert agent.status()["maintenance"]["reason"] == "new driver"
    assert "gpunode_maintenance 1.0" in agent.http().text

    assert agent.cli("resume").returncode == 0
    wait_for_unhealthy(session)
    assert agent.cli("resume").stdout == "nothing to change\n"


def test_a_pause_works_with_a_hung_driver_and_names_who_else_holds_it(agent, session, scratch_host):
    scratch_host.add_process(77, "nvidia-persiste", "/dev/nvidia0")
    [worker] = agent.children
    os.kill(worker, signal.SIGSTOP)

    paused = agent.cli("pause")

    assert (paused.returncode, start_time(worker)) == (1, None)
    assert "still held by nvidia-persiste (pid 77)" in paused.stdout


def test_an_invalid_allocate_request_is_counted_and_withdraws_nothing(agent, session):
    for _ in range(20):
        with pytest.raises(grpc.RpcError):
            session.allocate(["GPU-of-another-node"])
    session.allocate(session.healthy)

    counted = 'gpunode_allocations_total{{outcome="{}",resource="nvidia.com/gpu"}} {}.0'
    assert counted.format("refused", 20) in agent.http().text
    wait_for("the count", lambda: counted.format("granted", 1) in agent.http().text)
    assert [unhealthy(devices) for devices in session.lists] == [[]]


def test_a_library_upgraded_under_a_working_session_withdraws_every_gpu(agent, session):
    assert agent.cli("simulate", "mismatch").returncode == 0
    wait_for_unhealthy(session, *range(8))
    assert "550.163.01" in agent.wait_for_problem("driver.mismatch")["seen"]


def test_a_reload_applies_an_override(agent, session):
    agent.cli("simulate", "set", "clock_event_reasons=64", "--gpu", "6")
    agent.wait_for_problem("thermal.slowdown")
    assert "healthy (thermal.slowdown)" in agent.cli("status").stdout

    agent.configure(
        health={"hold_seconds": 0, "rules": [{"code": "thermal.slowdown", "withdraw": True}]}
    )
    assert agent.cli("config", "reload").stdout == "changed: health\n"
    wait_for_unhealthy(session, 6)

    agent.cli("simulate", "clear")
    wait_for_unhealthy(session)


def test_a_storm_through_both_channels_is_counted_once_while_pods_are_admitted(agent, session):
    for _ in range(20):
        enqueue(agent.host.root, [QueuedXid(0, 13)] * 1000)
        agent.host.log(*["NVRM: Xid (PCI:0000:18:00): 13, pid=1, name=a, storm"] * 1000)
        assert session.allocate(session.prefer(session.healthy, 2))
    agent.host.raise_xid(1, 79)

    wait_for_unhealthy(session, 1)
    wait_for(
        "the count", lambda: agent.ask("explain", gpu="0")["event_counts"] == {"xid.13": 20_000}
    )
    assert len(agent.ask("events")) < 5
    assert len(agent.log.splitlines()) < 50
