"""MIG on a host with NVSwitches, where a GPU must join the fabric before its first instance."""

import contextlib
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gpunode.config.compat.mig_parted import read_layout
from gpunode.sim.faults import CallFault, ReadingOverride
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.mig.change import LayoutManager
from gpunode.vendors.nvidia.nvml.report import FABRIC_COMPLETED, FABRIC_IN_PROGRESS
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.processes import children
from lab.support import wait_for

pytestmark = pytest.mark.slow
NOT_JOINED = ReadingOverride("fabric_state", FABRIC_IN_PROGRESS, gpu=0)
JOIN_FAILED = ReadingOverride("fabric_status", 999, gpu=0)
WAITING, PARTITIONED = (FABRIC_IN_PROGRESS, 0), (FABRIC_COMPLETED, 2)
LAYOUT = [{"devices": [0, 1], "mig-enabled": True, "mig-devices": {"3g.40gb": 2}}]


@pytest.fixture
def layout(agent):
    """A layout file that gives each of the first two GPUs of a prepared host two MIG devices."""
    agent.configure(mig_strategy="mixed")
    agent.cli("prepare")
    path = agent.root / "layouts.yaml"
    path.write_text(json.dumps({"version": "v1", "mig-configs": {"halves": LAYOUT}}))
    return path


def without_fabric_wait(agent):
    """Returns the object that the commands use, without their two-minute wait for the fabric."""
    return LayoutManager(agent.host.root, agent.host.nvidia.worker_command, fabric_seconds=0)


def apply_without_waiting(agent, layout):
    manager = without_fabric_wait(agent)
    plan = manager.plan(read_layout(layout, None))
    return manager.apply(plan, lambda _ids: (), contextlib.nullcontext(), dry_run=False)


def restore_without_waiting(agent):
    nothing = contextlib.nullcontext()
    return without_fabric_wait(agent).restore(nothing, nothing, dry_run=False)


def is_running(pid):
    """A process that has ended has no command line, even before it is reaped."""
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


def inject(agent, **faults):
    agent.host.inject(replace(agent.host.faults, **faults))


def states(agent):
    """Returns the fabric state and the number of MIG devices of the first two GPUs."""
    faults, gpus = agent.host.faults, agent.host.profile.gpus
    current = (faults.applied_to(gpus[index], index) for index in (0, 1))
    return [(gpu.telemetry.fabric_state, len(gpu.structure.mig_devices)) for gpu in current]


def test_mig_devices_wait_for_the_fabric_after_a_reset_both_in_apply_and_at_boot(agent, layout):
    inject(agent, registration_seconds=3)
    done = agent.cli("mig", "apply", layout)
    assert (done.returncode, states(agent)) == (0, [PARTITIONED, PARTITIONED]), done.stderr

    agent.reboot(registration_seconds=3)
    done = agent.cli("prepare")
    assert (done.returncode, states(agent)) == (0, [PARTITIONED, PARTITIONED]), done.stderr


@pytest.mark.parametrize(
    "fault",
    [
        {"readings": (NOT_JOINED,)},
        {"readings": (JOIN_FAILED,)},
        {"calls": (CallFault("UNKNOWN", "nvmlDeviceGetGpuFabricInfo*", gpu=0),)},
    ],
    ids=["not joined", "join failed", "unreadable"],
)
def test_a_gpu_that_has_not_joined_in_time_gets_its_mig_devices_later(agent, layout, fault):
    inject(agent, **fault)
    with pytest.raises(GpunodeError, match="GPU 0 has not joined the NVSwitch fabric"):
        apply_without_waiting(agent, layout)
    assert [count for _, count in states(agent)] == [0, 2]

    inject(agent, readings=(), calls=())

    assert "done: change GPU 0 from MIG on with no MIG devices" in agent.cli("prepare").stdout
    assert states(agent) == [PARTITIONED, PARTITIONED]
    assert agent.cli("prepare").stdout == "nothing to do\n"


def test_a_gpu_that_is_lost_while_it_waits_is_named_and_does_not_affect_the_others(agent, layout):
    inject(agent, readings=(NOT_JOINED,))
    command = [*COMMAND, "--root", agent.root, "mig", "apply", layout]

    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        try:
            # Once these exist, the worker has made its last change to the simulated host.
            wait_for("the other GPU's MIG devices", lambda: states(agent) == [WAITING, PARTITIONED])
            inject(agent, calls=(CallFault("GPU_IS_LOST", gpu=0),))
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()

    assert (process.returncode, "GPU 0: GPU is lost" in errors) == (2, True), errors


def test_a_driver_that_reports_no_fabric_is_not_waited_for(agent, layout):
    inject(agent, calls=(CallFault("FUNCTION_NOT_FOUND", "nvmlDeviceGetGpuFabricInfo*"),))

    apply_without_waiting(agent, layout)

    assert states(agent) == [PARTITIONED, PARTITIONED]


def test_gpus_that_are_configured_not_to_need_the_fabric_get_their_mig_devices(agent, layout):
    rules = [{"code": "fabric.not_ready", "withdraw": False}]
    agent.configure(mig_strategy="mixed", health={"rules": rules})
    inject(agent, readings=(NOT_JOINED,))
    partitioned_outside_fabric = [(FABRIC_IN_PROGRESS, 2), PARTITIONED]

    done = agent.cli("mig", "apply", layout)

    assert (done.returncode, states(agent)) == (0, partitioned_outside_fabric), done.stderr
    assert agent.cli("mig", "apply").stdout == "nothing to change\n"

    agent.reboot(readings=(NOT_JOINED,))
    done = agent.cli("prepare")
    assert (done.returncode, states(agent)) == (0, partitioned_outside_fabric), done.stderr


def test_the_agent_requests_a_restore_when_a_gpu_joins_the_fabric_late(agent, kubelet, layout):
    apply_without_waiting(agent, layout)
    agent.reboot(readings=(NOT_JOINED,))

    changes = restore_without_waiting(agent)

    assert changes.actions == ["change GPU 1 from MIG off to 2 x 3g.40gb"]
    assert "GPU 0 has not joined the NVSwitch fabric" in changes.warnings[0]
    # A restart of the agent runs this, and must not wait for the fabric a second time.
    assert agent.cli("prepare").stdout == "nothing to do\n"
    assert states(agent) == [WAITING, PARTITIONED]

    kubelet.start()
    agent.start(environment=agent.systemd_environment(), mig_strategy="mixed")
    assert "GPU 0 gets no MIG devices" in agent.wait_for_problem("mig.deferred")["seen"]
    inject(agent, readings=())

    kubelet.wait_for_healthy({"mig-3g.40gb": 4, "gpu": 6})
    agent.wait_until_ok()
    assert states(agent) == [PARTITIONED, PARTITIONED]
    # The systemd unit that the agent started has paused the agent, and has resumed it.
    pauses = [event for event in agent.ask("events") if event["kind"] in ("paused", "resumed")]
    assert ["gpunode prepare" in json.dumps(event) for event in pauses] == [True, True]


def test_a_restore_that_is_killed_while_it_waits_is_finished_later(agent, layout):
    apply_without_waiting(agent, layout)
    agent.reboot(readings=(NOT_JOINED,))

    with subprocess.Popen([*COMMAND, "--root", agent.root, "prepare"], env=ENVIRONMENT) as process:
        try:
            wait_for("the other GPU's MIG devices", lambda: states(agent) == [WAITING, PARTITIONED])
            workers = children(process.pid)
        finally:
            process.kill()
    wait_for("the worker's end", lambda: not any(map(is_running, workers)))
    inject(agent, readings=())

    assert "done: change GPU 0" in agent.cli("prepare").stdout
    assert states(agent) == [PARTITIONED, PARTITIONED]


def test_apply_recreates_mig_devices_that_were_created_too_early(agent, layout):
    apply_without_waiting(agent, layout)
    first, second = sorted(agent.host.faults.divisions, key=lambda layout: layout.gpu)
    inject(agent, divisions=(replace(first, suspended_fabric_state=FABRIC_IN_PROGRESS), second))
    agent.start(mig_strategy="mixed")
    assert "`gpunode mig apply`" in agent.wait_for_problem("fabric.not_ready")["seen"]
    agent.stop()
    problems = json.loads(agent.cli("doctor", "--json", "--timeout=100").stdout)["findings"]
    [fix] = (problem["fix"] for problem in problems if problem["id"] == "fabric.not_ready")
    assert fix.startswith("gpunode mig apply")

    done = agent.cli("mig", "apply")

    assert done.stdout == "done: recreate the MIG devices of GPU 0 once it has joined the fabric\n"
    assert states(agent) == [PARTITIONED, PARTITIONED]


def test_a_late_restore_keeps_mig_devices_that_someone_else_has_created(agent, layout):
    apply_without_waiting(agent, layout)
    first, second = sorted(agent.host.faults.divisions, key=lambda layout: layout.gpu)
    agent.reboot(readings=(NOT_JOINED,))
    restore_without_waiting(agent)
    assert states(agent) == [WAITING, PARTITIONED]
    inject(agent, readings=(), divisions=(replace(first, instances=first.instances[:1]), second))

    assert agent.cli("prepare").stdout == "nothing to do\n"

    assert states(agent) == [(FABRIC_COMPLETED, 1), PARTITIONED]
    problems = agent.start(mig_strategy="mixed").status()["problems"]
    ids = [problem["id"] for problem in problems]
    assert [name for name in ids if name.startswith("mig.")] == ["mig.differs"]
