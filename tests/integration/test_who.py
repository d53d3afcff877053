"""`gpunode who` and `gpunode status --watch`, over a made-up /proc."""

import json
import os
import pty
import select
import subprocess
import uuid

import pytest

from gpunode.sim.faults import CallFault, Job, ReadingOverride
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.containers import SANDBOX
from helpers.hosts import profile
from helpers.tools import need, need_root
from lab import cuda_images
from lab.runtime import Runtime, runc_program
from lab.support import wait_for

GPUS = profile("h100x8").gpus
IDS = [gpu.identity.uuid for gpu in GPUS]
NODES = [f"/dev/nvidia{gpu.identity.minor}" for gpu in GPUS]
RESOURCE = "nvidia.com/gpu"
SYSTEMD = "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice/cri-a1.scope"
CGROUPFS = "4:devices:/kubepods/besteffort/pod{}/a1\n3:cpu:/kubepods/besteffort/pod{}/a1"


@pytest.fixture
def in_pod(scratch_host):
    def start(pid, pod, *nodes, cgroup=SYSTEMD):
        uid = str(uuid.UUID(int=pid))
        spelled = uid.replace("-", "_") if cgroup is SYSTEMD else uid
        scratch_host.add_process(pid, f"job{pid}", *nodes)
        scratch_host.write(f"/proc/{pid}/cgroup", cgroup.format(spelled, spelled))
        logs = scratch_host.root.path(f"/var/log/pods/{pod.replace('/', '_')}_{uid}")
        logs.mkdir(parents=True)
        os.utime(logs, (pid, pid))
        return uid

    return start


def who(agent, *options):
    done = agent.cli("who", "--json", *options)
    report = json.loads(done.stdout)
    claims = {
        (f"{gpu['index']}" + (f":{c['slice']['index']}" if c["slice"] else ""), c["state"]): (
            c["pod"] or c["unit"],
            [process["pid"] for process in c["processes"]],
        )
        for gpu in report["gpus"]
        for c in gpu["claims"]
    }
    return done.returncode, claims, report


def test_it_tells_the_four_states_apart(agent, kubelet, scratch_host, in_pod):
    agent.start()
    for gpu, pod in enumerate(["a/train", "a/notebook", "a/asleep", "a/db-0"]):
        kubelet.run_pod(pod, RESOURCE, [IDS[gpu]])
    kubelet.run_pod("b/sneak")
    in_pod(10, "a/train", NODES[0])
    in_pod(11, "a/notebook", NODES[1], cgroup=CGROUPFS)
    in_pod(12, "a/db-0", NODES[3])
    in_pod(13, "a/db-0")
    in_pod(14, "b/sneak", NODES[4])
    in_pod(15, "b/deleted", f"{NODES[5]} (deleted)")
    scratch_host.add_process(16, "miner")
    scratch_host.write("/proc/16/cgroup", "0::/user.slice/user-1000.slice/session-3.scope")
    scratch_host.add_process(17, "nvidia-persiste", *NODES)
    busy = (ReadingOverride("gpu_utilization_percent", 97, gpu=0),)
    agent.inject(jobs=(Job(10, 0), Job(11, 1), Job(16, 6)), readings=busy)
    agent.wait_for("the load", lambda status: status["gpus"][0]["utilization_percent"] == 97)

    code, claims, report = who(agent)

    assert claims == {
        ("0", "busy"): ("a/train", [10]),
        ("1", "idle"): ("a/notebook", [11]),
        ("2", "idle"): ("a/asleep", []),
        ("3", "idle"): ("a/db-0", []),
        ("3", "orphaned"): ("a/db-0", [12]),
        ("4", "unallocated"): ("b/sneak", [14]),
        ("5", "orphaned"): ("b/deleted", [15]),
        ("6", "unallocated"): ("session-3.scope", [16]),
    }
    assert (code, report["gaps"]) == (1, [])
    rows = [line.split() for line in agent.cli("who").stdout.splitlines()]
    assert ["0", "busy", "97%", "1024", "a/train", "(main)", RESOURCE, "job10", "(10)"] in rows
    assert ["7", "free", "0%"] in rows
    assert rows[-1][-2:] == ["nvidia-persiste", "(17)"]


@pytest.mark.slow
def test_a_completed_pod_that_kubelet_still_lists_has_ended(agent, kubelet, scratch_host, root):
    """Kubelet lists such pods until 1.34. The real containerd reports that it has ended."""
    need_root()
    need("apt-get", "busybox")
    agent.start()
    scratch_host.write("/usr/bin/containerd", "")
    (root / "usr/bin/containerd").chmod(0o755)
    runtime = Runtime(root, SANDBOX, runc_program("1.1"))
    try:
        (root / "images.tar").write_bytes(cuda_images.archive(["python"]))
        runtime.load(root / "images.tar", [SANDBOX])
        runtime.start_sandbox()
        kubelet.run_pod("a/job")
        scratch_host.add_process(10, "left", NODES[0])
        scratch_host.write("/proc/10/cgroup", SYSTEMD.format(runtime.pod_uid.replace("-", "_")))
        (root / f"var/log/pods/a_job_{runtime.pod_uid}").mkdir(parents=True)
        assert who(agent)[1] == {("0", "unallocated"): ("a/job", [10])}

        runtime.stop_sandbox()

        assert who(agent)[1] == {("0", "orphaned"): ("a/job", [10])}
    finally:
        runtime.stop()


def test_a_pod_is_allocated_only_its_own_partition(agent, kubelet, in_pod):
    slices = agent.start(simulate="a100-mig", mig_strategy="mixed").status()["gpus"][0]["slices"]
    kubelet.run_pod("a/infer", slices[1]["resource"], [slices[1]["id"]])
    in_pod(10, "a/infer", "/dev/nvidia0")
    agent.inject(jobs=(Job(10, 0, slices[1]["instance"]),))
    assert who(agent)[:2] == (0, {("0:1", "busy"): ("a/infer", [10])})

    agent.inject(jobs=(Job(10, 0, slices[2]["instance"]),))

    assert who(agent)[1].keys() == {("0:1", "idle"), ("0:2", "unallocated")}


def test_it_says_what_it_can_without_kubelet_and_with_a_hung_driver(agent, kubelet, in_pod):
    kubelet.directory.mkdir(parents=True)
    uid = in_pod(10, "a/train", NODES[2])
    (agent.root / f"var/lib/kubelet/pods/{uid}").mkdir(parents=True)
    kubelet.checkpoint_pod(uid=uid, gpu=[IDS[2]])
    agent.start().inject(CallFault("hang", "*RunningProcesses*"))

    code, claims, report = who(agent, "--timeout", "2")

    assert (code, claims) == (3, {("2", "idle"): ("a/train", [10])})
    assert [gap.split()[0] for gap in report["gaps"]] == ["NVML", "kubelet"]


def test_during_a_pause_it_names_the_holders_and_leaves_the_driver_alone(agent, scratch_host):
    agent.start().ask("pause", seconds=600, reason="a reset")
    scratch_host.add_process(10, "left", NODES[4])
    agent.inject(CallFault("crash"))

    _, claims, report = who(agent)

    assert claims == {("4", "unallocated"): ("the host", [10])}
    assert "during a pause" in report["gaps"][0]


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["table", "json"])
def test_the_live_view_follows_a_fault_and_a_restart(agent, options):
    screen, terminal = pty.openpty()
    command = [*COMMAND, "--root", agent.start().root, "status", "--watch", *options]
    environment = ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "200", "LINES": "60"}
    watch = subprocess.Popen(command, stdout=terminal, env=environment)

    def wait_to_see(text):
        shown = bytearray()

        def is_shown():
            while select.select([screen], [], [], 0)[0]:
                shown.extend(os.read(screen, 1 << 16))
            return text.encode() in shown

        wait_for(text, is_shown)

    try:
        wait_to_see("8 of 8 healthy")
        agent.stop()
        wait_to_see("the agent does not answer")
        agent.inject(CallFault("GPU_IS_LOST", gpu=1))
        agent.start()
        wait_to_see("7 of 8 healthy")
    finally:
        watch.kill()
        watch.wait(30)
        os.close(screen)
        os.close(terminal)
