"""The running agent holds a starting kubelet with real file leases, and always lets it go."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest

from gpunode.daemon.pausing import AgentPause
from gpunode.deviceplugin.hold import holder
from gpunode.host.processes import Process
from gpunode.kubelet.checkpoint import FILE as CHECKPOINT
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.worker_client import WorkerProcess, python_command
from helpers.hosts import profile
from helpers.starting_kubelet import StartingKubelet
from lab.support import run, wait_for

GPU = profile("h100x8").gpus[2].identity.uuid
RESOLVED = "/run/systemd/resolve/resolv.conf"


@pytest.fixture
def host(scratch_host, kubelet):
    """A host with systemd-resolved, on which kubelet is stopped and one GPU is allocated."""
    scratch_host.write("/usr/lib/systemd/system/kubelet.service", "")
    scratch_host.write("/etc/resolv.conf", "nameserver 127.0.0.53\n")
    scratch_host.write(RESOLVED, "nameserver 192.0.2.1\n")
    set_resolv_conf(scratch_host, RESOLVED)
    kubelet.directory.mkdir(parents=True)
    kubelet.checkpoint_pod(gpu=[GPU])
    return scratch_host


@pytest.fixture
def start_kubelet(root):
    started = []

    def start(resolv_conf=RESOLVED, refusal=""):
        started.append(StartingKubelet(root, resolv_conf, refusal))
        return started[-1]

    yield start
    for each in started:
        each.kill()


def set_resolv_conf(host, path):
    host.write("/var/lib/kubelet/config.yaml", f'resolvConf: "{path}"\n')


def wait_for_hold(agent, **expected):
    status = agent.wait_for(expected, lambda s: expected.items() <= s["admission_hold"].items())
    return status["admission_hold"]


def holders(agent):
    commands = {pid: Process(Root(), pid).read("cmdline") for pid in agent.children}
    return [pid for pid, command in commands.items() if holder.__name__ in command]


def lease_on(host, path):
    """Returns the line of /proc/locks for the lease on this file, or None."""
    inode = f":{host.root.path(path).stat().st_ino} "
    lines = Path("/proc/locks").read_text().splitlines()
    return next((line for line in lines if "LEASE" in line and inode in line), None)


@contextlib.contextmanager
def other_plugin(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        yield


def hold_with_frozen_agent(agent, host, start_kubelet):
    wait_for_hold(agent.start(), active=True)
    agent.process.send_signal(signal.SIGSTOP)
    kubelet = start_kubelet()
    for path in (RESOLVED, CHECKPOINT):
        wait_for("kubelet to wait", lambda path=path: "BREAKING" in (lease_on(host, path) or ""))
    return kubelet


@pytest.fixture(autouse=True)
def _agent_is_thawed(agent):
    yield
    if agent.process:
        agent.process.send_signal(signal.SIGCONT)


def test_kubelet_admits_after_our_list_at_its_first_start_and_at_a_restart(
    agent, host, start_kubelet
):
    wait_for_hold(agent.start(), active=True, protected=True, file=RESOLVED, reason=None)

    for count in (1, 2):
        kubelet = start_kubelet()
        healthy, seconds = kubelet.admission()
        assert GPU in healthy
        assert seconds < 3
        wait_for_hold(agent, active=False, last_outcome="released")
        assert (lease_on(host, RESOLVED), lease_on(host, CHECKPOINT)) == (None, None)
        assert f'gpunode_kubelet_holds_total{{outcome="released"}} {count}' in agent.http().text
        kubelet.kill()

    assert agent.log.count("INFO kubelet was held for ") == 2
    assert f"protected by a lease on {RESOLVED}; kubelet was last" in agent.cli("status").stdout
    assert f"protected by a lease on {RESOLVED}" in agent.cli("doctor", "--json").stdout


def test_with_the_hold_off_kubelet_admits_before_our_list(agent, host, start_kubelet):
    hold = wait_for_hold(agent.start(hold_admission=False), reason="hold_admission is false")

    assert start_kubelet().admission()[0] == []
    assert (hold["protected"], holders(agent)) == (False, [])
    assert "not protected, since hold_admission is false" in agent.cli("status").stdout
    assert "gpunode_kubelet_hold_available 0" in agent.http().text


def test_there_is_no_hold_for_gpus_that_another_plugin_advertises(agent, host, kubelet):
    with other_plugin(kubelet.directory / "nvidia-gpu.sock"):
        wait_for_hold(agent.start(), reason="another device plugin advertises the GPUs")
        wait_for("no holder", lambda: not holders(agent))


def test_another_vendors_plugin_leaves_our_gpus_protected(agent, host, kubelet, start_kubelet):
    nvidia_gpu = profile("two-vendors").gpus[0].identity.uuid
    kubelet.checkpoint_pod(gpu=[nvidia_gpu])
    with other_plugin(kubelet.directory / "amd.com_gpu"):
        agent.start(simulate="two-vendors").wait_for_problem("kubelet.rival_plugin")
        wait_for_hold(agent, active=True, file=RESOLVED)

        healthy, seconds = start_kubelet().admission()

    assert healthy == [nvidia_gpu]
    assert seconds < 3


def test_there_is_no_holder_while_none_of_our_gpus_is_allocated(agent, host, kubelet):
    other = {"PodUID": "uid-1", "ResourceName": "example.com/nic", "DeviceIDs": {"-1": ["a"]}}
    kubelet.write_checkpoint([other])
    wait_for_hold(agent.start(), protected=True, active=False)
    wait_for("no holder", lambda: not holders(agent))

    kubelet.checkpoint_pod(gpu=[GPU])
    wait_for("the lease", lambda: lease_on(host, RESOLVED))
    kubelet.write_checkpoint([])

    wait_for("no holder", lambda: not holders(agent))
    assert lease_on(host, RESOLVED) is None


@pytest.mark.parametrize(
    ("setting", "used", "reason"),
    [
        ("", "", "kubelet's resolvConf is empty"),
        (
            "/etc/resolv.conf",
            "/etc/resolv.conf",
            "kubelet's resolvConf is the host's /etc/resolv.conf",
        ),
        (RESOLVED, "/etc/resolv.conf", None),
    ],
    ids=["empty", "the host's", "not what the agent has read"],
)
@pytest.mark.slow
def test_the_checkpoint_serves_where_resolv_conf_cannot(
    agent, host, start_kubelet, setting, used, reason
):
    set_resolv_conf(host, setting)
    hold = wait_for_hold(agent.start(), active=True, file=CHECKPOINT if reason else RESOLVED)
    assert hold["reason"] == reason
    assert lease_on(host, "/etc/resolv.conf") is None

    healthy, seconds = start_kubelet(used).admission()

    assert GPU in healthy
    assert seconds < 10


def test_the_file_behind_etc_resolv_conf_is_never_leased(agent, host):
    wait_for_hold(agent.start(), active=True, file=RESOLVED)

    host.link("/etc/resolv.conf", f"..{RESOLVED}")

    wait_for("the lease to end", lambda: not lease_on(host, RESOLVED), timeout=2)
    wait_for_hold(agent, file=CHECKPOINT)
    agent.stop()
    assert "the host's /etc/resolv.conf" in wait_for_hold(agent.start(), active=True)["reason"]
    assert lease_on(host, RESOLVED) is None


def test_other_programs_pass_at_once_and_the_lease_comes_back(agent, host, start_kubelet):
    wait_for_hold(agent.start(), active=True)
    agent.process.send_signal(signal.SIGSTOP)
    path = host.root.path(RESOLVED)

    for script in ('cat "$0"', 'echo "#" >>"$0"', 'cp "$0" "$0.new"; mv "$0.new" "$0"'):
        wait_for("the lease", lambda: "ACTIVE" in (lease_on(host, RESOLVED) or ""))
        started = time.monotonic()
        run("sh", "-c", script, path)
        assert time.monotonic() - started < 0.5

    agent.process.send_signal(signal.SIGCONT)
    assert GPU in start_kubelet().admission()[0]


def test_another_program_passes_at_once_even_while_kubelet_is_held(agent, host, start_kubelet):
    kubelet = hold_with_frozen_agent(agent, host, start_kubelet)

    started = time.monotonic()
    run("cat", host.root.path(RESOLVED), host.root.path(CHECKPOINT))

    assert time.monotonic() - started < 0.5
    assert kubelet.admission()[0] == []
    agent.process.send_signal(signal.SIGCONT)
    wait_for_hold(agent, last_outcome="interrupted")


@pytest.mark.slow
def test_our_own_commands_do_not_end_a_hold_at_the_checkpoint(agent, host, start_kubelet):
    set_resolv_conf(host, "")
    wait_for_hold(agent.start(), active=True)
    kubelet = start_kubelet("")
    wait_for_hold(agent, holding=True)

    assert "uid-1" in agent.cli("who", "--json").stdout

    assert GPU in kubelet.admission()[0]
    wait_for_hold(agent, last_outcome="released")


async def test_the_holder_keeps_a_file_at_which_kubelet_waits(host, start_kubelet):
    both = sorted(str(host.root.path(path)) for path in (CHECKPOINT, RESOLVED))
    socket_path = str(host.root.path("/var/lib/kubelet/pod-resources/kubelet.sock"))

    async def waits_at(files):
        request = {"files": files, "kubelet": None, "passes": []}
        line = json.dumps(request | {"pod_resources_socket": socket_path})
        wait = (await process.ask(line, 10, 10))["wait"]
        return wait and wait["paths"]

    process = WorkerProcess(python_command(holder.__name__, "/nonexistent"), Clock())
    async with process:
        await waits_at(both)
        start_kubelet()
        for _ in range(400):
            if await waits_at(both) == both:
                break
            await asyncio.sleep(0.05)

        assert await waits_at([str(host.root.path(CHECKPOINT))]) == both
        assert await waits_at([]) is None


def test_a_program_with_kubelet_built_in_may_read_the_file_first(agent, host, start_kubelet):
    wait_for_hold(agent.start(), active=True)
    host.link("/usr/bin/k3s-agent", "/bin/cat")

    run(host.root.path("/usr/bin/k3s-agent"), host.root.path(RESOLVED), timeout=5)

    assert agent.status()["admission_hold"]["last_outcome"] is None
    assert GPU in start_kubelet().admission()[0]


def test_kubelet_goes_on_when_the_agent_is_killed(agent, host, start_kubelet):
    kubelet = hold_with_frozen_agent(agent, host, start_kubelet)

    agent.kill()

    assert kubelet.admission(timeout=7)[0] == []


def test_the_watchdog_ends_a_frozen_holder_and_starts_another(agent, host, start_kubelet):
    kubelet = hold_with_frozen_agent(agent, host, start_kubelet)
    [frozen] = holders(agent)

    os.kill(frozen, signal.SIGSTOP)
    agent.process.send_signal(signal.SIGCONT)

    kubelet.admission(timeout=15)
    wait_for("another holder", lambda: holders(agent) not in ([], [frozen]))
    assert "the lease holder failed: its process was stopped" in agent.log
    wait_for_hold(agent, protected=True)


@pytest.mark.slow
@pytest.mark.parametrize("agent_is", ["frozen", "unable to register"])
def test_kubelet_goes_on_at_the_time_limit(agent, host, start_kubelet, agent_is):
    if agent_is == "frozen":
        kubelet = hold_with_frozen_agent(agent, host, start_kubelet)
    else:
        wait_for_hold(agent.start(), active=True)
        kubelet = start_kubelet(refusal="not today")

    healthy, seconds = kubelet.admission(timeout=holder.MAX_HOLD_SECONDS + 10)

    assert healthy == []
    assert holder.MAX_HOLD_SECONDS <= seconds < holder.MAX_HOLD_SECONDS + 2
    agent.process.send_signal(signal.SIGCONT)
    wait_for_hold(agent, last_outcome="timed_out", active=False)
    assert "WARNING kubelet was held for 30." in agent.log


def test_a_kubelet_that_dies_while_it_is_held_does_not_use_up_the_hold(agent, host, start_kubelet):
    hold_with_frozen_agent(agent, host, start_kubelet).kill()
    agent.process.send_signal(signal.SIGCONT)
    wait_for_hold(agent, last_outcome="interrupted")

    assert GPU in start_kubelet().admission()[0]


def test_a_host_without_leases_gets_a_warning_with_the_cause(agent, host):
    host.write("/proc/sys/fs/leases-enable", "0\n")

    problem = agent.start().wait_for_problem("kubelet.unprotected")

    assert "fs.leases-enable is 0" in problem["seen"]
    assert "kubelet.unprotected" in agent.cli("doctor", "--json").stdout


def test_files_that_a_program_keeps_open_are_reported(agent, host):
    with host.root.path(CHECKPOINT).open():
        with host.root.path(RESOLVED).open():
            problem = agent.start().wait_for_problem("kubelet.unprotected")
        assert problem["seen"].count("another program keeps it open") == 2
        wait_for_hold(agent, file=RESOLVED)


def test_a_command_that_pauses_the_agent_does_not_take_the_holder_for_a_worker(agent, host):
    wait_for_hold(agent.start(), active=True)
    warnings = []

    with AgentPause(host.root, "gpunode mig apply", warnings.append).paused():
        assert agent.children == holders(agent) != []

    assert warnings == []
