"""MIG on a host with NVSwitches, where a GPU must join the fabric before its first instance."""

import contextlib
import json
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gpunode.config.mig import read_layout
from gpunode.sim.faults import CallFault, Reading
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.mig.change import Repartition
from gpunode.vendors.nvidia.nvml.report import FABRIC_COMPLETED, FABRIC_IN_PROGRESS
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.processes import children
from lab.support import wait_for

UNANSWERED = Reading("fabric_state", FABRIC_IN_PROGRESS, gpu=0)
REFUSED = Reading("fabric_status", 999, gpu=0)
WAITING, DIVIDED = (FABRIC_IN_PROGRESS, 0), (FABRIC_COMPLETED, 2)
LAYOUT = [{"devices": [0, 1], "mig-enabled": True, "mig-devices": {"3g.40gb": 2}}]


@pytest.fixture
def layout(agent):
    """A file that halves the first two GPUs of a prepared host."""
    agent.configure(mig_strategy="mixed")
    agent.cli("prepare")
    path = agent.root / "layouts.yaml"
    path.write_text(json.dumps({"version": "v1", "mig-configs": {"halves": LAYOUT}}))
    return path


def impatient(agent):
    """What the commands run, without their two minutes of waiting for the fabric."""
    return Repartition(agent.host.root, agent.host.nvidia.worker_command, fabric_seconds=0)


def apply_at_once(agent, layout):
    repartition = impatient(agent)
    plan = repartition.plan(read_layout(layout, None))
    return repartition.apply(plan, lambda _ids: (), contextlib.nullcontext(), dry_run=False)


def restore_at_once(agent):
    nothing = contextlib.nullcontext()
    return impatient(agent).restore(nothing, nothing, dry_run=False)


def as_under_systemd(agent):
    """The agent's environment, with a `systemctl` that runs what gpunode-prepare.service does."""
    systemctl = agent.root / "bin/systemctl"
    systemctl.parent.mkdir()
    prepare = shlex.join([*COMMAND, "--root", str(agent.root), "prepare"])
    systemctl.write_text(f'#!/bin/sh\n[ "$*" = "start gpunode-prepare.service" ] && {prepare}\n')
    systemctl.chmod(0o755)
    return {"GPUNODE_CONFINED": "1", "PATH": f"{systemctl.parent}:{os.environ['PATH']}"}


def is_running(pid):
    """A process that has ended has no command line, even before it is reaped."""
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


def inject(agent, **faults):
    agent.host.inject(replace(agent.host.faults, **faults))


def states(agent):
    """The fabric state and the number of slices of the first two GPUs."""
    faults, gpus = agent.host.faults, agent.host.profile.gpus
    now = (faults.applied_to(gpus[at], at) for at in (0, 1))
    return [(gpu.telemetry.fabric_state, len(gpu.structure.mig_devices)) for gpu in now]


def test_slices_wait_for_the_fabric_after_a_reset_both_in_apply_and_at_boot(agent, layout):
    inject(agent, registration_seconds=3)
    done = agent.cli("mig", "apply", layout)
    assert (done.returncode, states(agent)) == (0, [DIVIDED, DIVIDED]), done.stderr

    agent.reboot(registration_seconds=3)
    done = agent.cli("prepare")
    assert (done.returncode, states(agent)) == (0, [DIVIDED, DIVIDED]), done.stderr


@pytest.mark.parametrize(
    "fault",
    [
        {"readings": (UNANSWERED,)},
        {"readings": (REFUSED,)},
        {"calls": (CallFault("UNKNOWN", "nvmlDeviceGetGpuFabricInfo*", gpu=0),)},
    ],
    ids=["no answer", "refused", "unreadable"],
)
def test_a_gpu_that_has_not_joined_in_time_gets_its_slices_only_later(agent, layout, fault):
    inject(agent, **fault)
    with pytest.raises(GpunodeError, match="GPU 0 has not joined the NVSwitch fabric"):
        apply_at_once(agent, layout)
    assert [count for _, count in states(agent)] == [0, 2]

    inject(agent, readings=(), calls=())

    assert "done: change GPU 0 from MIG on, with no slices" in agent.cli("prepare").stdout
    assert states(agent) == [DIVIDED, DIVIDED]
    assert agent.cli("prepare").stdout == "nothing to do\n"


def test_a_gpu_that_is_lost_while_it_waits_is_named_and_costs_the_others_nothing(agent, layout):
    inject(agent, readings=(UNANSWERED,))
    command = [*COMMAND, "--root", agent.root, "mig", "apply", layout]

    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        try:
            # The worker is past its last change to the simulation once these exist.
            wait_for("the other GPU's slices", lambda: states(agent) == [WAITING, DIVIDED])
            inject(agent, calls=(CallFault("GPU_IS_LOST", gpu=0),))
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()

    assert (process.returncode, "GPU 0: GPU is lost" in errors) == (2, True), errors


def test_a_driver_that_reports_no_fabric_is_not_waited_for(agent, layout):
    inject(agent, calls=(CallFault("FUNCTION_NOT_FOUND", "nvmlDeviceGetGpuFabricInfo*"),))

    apply_at_once(agent, layout)

    assert states(agent) == [DIVIDED, DIVIDED]


def test_gpus_that_are_configured_to_serve_without_the_fabric_get_their_slices(agent, layout):
    rules = [{"code": "fabric.not_ready", "withdraw": False}]
    agent.configure(mig_strategy="mixed", health={"rules": rules})
    inject(agent, readings=(UNANSWERED,))
    divided_outside = [(FABRIC_IN_PROGRESS, 2), DIVIDED]

    done = agent.cli("mig", "apply", layout)

    assert (done.returncode, states(agent)) == (0, divided_outside), done.stderr
    assert agent.cli("mig", "apply").stdout == "nothing to change\n"

    agent.reboot(readings=(UNANSWERED,))
    done = agent.cli("prepare")
    assert (done.returncode, states(agent)) == (0, divided_outside), done.stderr


def test_the_agent_has_the_layout_restored_when_the_fabric_comes_late(agent, kubelet, layout):
    apply_at_once(agent, layout)
    agent.reboot(readings=(UNANSWERED,))

    changes = restore_at_once(agent)

    assert changes.actions == ["change GPU 1 from MIG off to 2 x 3g.40gb"]
    assert "GPU 0 has not joined the NVSwitch fabric" in changes.warnings[0]
    # A restart of the agent runs this, and must not wait for the fabric a second time.
    assert agent.cli("prepare").stdout == "nothing to do\n"
    assert states(agent) == [WAITING, DIVIDED]

    kubelet.start()
    agent.start(environment=as_under_systemd(agent), mig_strategy="mixed")
    assert "GPU 0 wait" in agent.wait_for_problem("mig.deferred")["seen"]
    inject(agent, readings=())

    kubelet.wait_for_healthy({"mig-3g.40gb": 4, "gpu": 6})
    agent.wait_until_ok()
    assert states(agent) == [DIVIDED, DIVIDED]
    # The unit that the agent had started paused it, and ended that pause again.
    pauses = [each for each in agent.ask("events") if each["kind"] in ("paused", "resumed")]
    assert ["gpunode prepare" in json.dumps(each) for each in pauses] == [True, True]


def test_a_restore_that_is_killed_while_it_waits_is_finished_later(agent, layout):
    apply_at_once(agent, layout)
    agent.reboot(readings=(UNANSWERED,))

    with subprocess.Popen([*COMMAND, "--root", agent.root, "prepare"], env=ENVIRONMENT) as process:
        try:
            wait_for("the other GPU's slices", lambda: states(agent) == [WAITING, DIVIDED])
            workers = children(process.pid)
        finally:
            process.kill()
    wait_for("the worker's end", lambda: not any(map(is_running, workers)))
    inject(agent, readings=())

    assert "done: change GPU 0" in agent.cli("prepare").stdout
    assert states(agent) == [DIVIDED, DIVIDED]


def test_slices_that_were_made_too_early_are_made_again_by_apply(agent, layout):
    apply_at_once(agent, layout)
    first, second = sorted(agent.host.faults.divisions, key=lambda each: each.gpu)
    inject(agent, divisions=(replace(first, suspended_fabric_state=FABRIC_IN_PROGRESS), second))
    agent.start(mig_strategy="mixed")
    assert "`gpunode mig apply`" in agent.wait_for_problem("fabric.not_ready")["seen"]
    agent.stop()
    findings = json.loads(agent.cli("doctor", "--json", "--timeout=100").stdout)["findings"]
    [fix] = (each["fix"] for each in findings if each["id"] == "fabric.not_ready")
    assert fix.startswith("gpunode mig apply")

    done = agent.cli("mig", "apply")

    assert done.stdout == "done: create the slices of GPU 0 again, once it has joined the fabric\n"
    assert states(agent) == [DIVIDED, DIVIDED]


def test_a_late_restore_leaves_slices_alone_that_someone_has_made_meanwhile(agent, layout):
    apply_at_once(agent, layout)
    first, second = sorted(agent.host.faults.divisions, key=lambda each: each.gpu)
    agent.reboot(readings=(UNANSWERED,))
    restore_at_once(agent)
    assert states(agent) == [WAITING, DIVIDED]
    inject(agent, readings=(), divisions=(replace(first, instances=first.instances[:1]), second))

    assert agent.cli("prepare").stdout == "nothing to do\n"

    assert states(agent) == [(FABRIC_COMPLETED, 1), DIVIDED]
    problems = agent.start(mig_strategy="mixed").status()["problems"]
    assert [each["id"] for each in problems if each["id"].startswith("mig.")] == ["mig.differs"]
