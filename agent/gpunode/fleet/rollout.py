"""Takes one node through a rollout: lock, drain, pause, change, resume, verify and uncordon.

The change belongs to an Ansible role, and may include a reboot. So a rollout is a few steps around
it, which the gpunode_rollout action plugin calls on the controller, each in a new process:

    begin -> prepare -> (the change) -> resume -> verify -> finish
    fail, after an error anywhere past begin

Every step starts from what it finds on the Node and the host. That is how a run that was killed or
has failed is finished by running it again.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from gpunode.fleet import operands
from gpunode.fleet.baseline import AgentStatus
from gpunode.fleet.verification import Expectation
from gpunode.host.changes import Changes
from gpunode.k8s.drain import drain
from gpunode.k8s.kubectl_api import KubectlApi
from gpunode.k8s.node_lock import NodeLock
from gpunode.model import Withdrawal
from gpunode.util.errors import GpunodeError

# As long as the node lock's lease. If the run is killed, the pause ends by itself after this.
PAUSE_DURATION = "3h"

# Runs `gpunode ARGUMENTS --json` on the node's host and returns its JSON, or raises GpunodeError.
RunOnHost = Callable[[list[str]], Any]


class Postcondition(Enum):
    """What a node must show after a rollout, compared with its status before it."""

    # The agent is not meant to advertise anything.
    NOTHING = auto()
    # As many GPUs are healthy as before.
    NO_GPU_LOST = auto()
    # The same, and the resources, device IDs and lasting faults have not changed.
    NOTHING_LOST = auto()
    # Every GPU is healthy, as it should be after a reboot, unless it awaits `gpunode release`.
    ALL_GPUS_BACK = auto()


@dataclass(frozen=True)
class RolloutKind:
    """What one playbook does to a node."""

    # The name in the Node's annotations and in the baseline's file name.
    name: str
    postcondition: Postcondition
    # Set for a rollout that pauses the agent. It tells that pause from anyone else's, and is
    # compared with what a killed run of an earlier version has left, so it must not be reworded.
    pause_reason: str | None = None


ROLLOUT_KINDS = {
    "upgrade": RolloutKind("upgrade", Postcondition.NOTHING_LOST),
    "upgrade-driver": RolloutKind(
        "upgrade-driver", Postcondition.ALL_GPUS_BACK, pause_reason="a driver upgrade"
    ),
    "mig": RolloutKind("mig", Postcondition.NO_GPU_LOST),
    "shadow": RolloutKind("shadow", Postcondition.NOTHING),
    "migration": RolloutKind("migration", Postcondition.NO_GPU_LOST),
    # A rollback shares the migration's name, so that it also lifts a failed migration's cordon.
    "rollback": RolloutKind("migration", Postcondition.NOTHING),
}


@dataclass(frozen=True)
class Run:
    """One node's settings and starting point. Ansible carries it from step to step as JSON."""

    # A key of ROLLOUT_KINDS.
    job: str
    node: str
    kubectl: str
    kubeconfig: str
    drain_timeout: int
    drain_force: bool
    # The agent's status when this run began.
    status: AgentStatus = field(default_factory=dict)
    # Its status before the rollout's first run, which may be an earlier one that did not finish.
    baseline: AgentStatus = field(default_factory=dict)


class Rollout:
    """The steps of one run on one node. In a dry run they only say what they would do."""

    def __init__(
        self, run: Run, pid: int, on_host: RunOnHost, say: Callable[[str], None], dry_run: bool
    ) -> None:
        self.run = run
        # Whether a step has changed anything, or would have.
        self.changed = False
        self._kind = ROLLOUT_KINDS[run.job]
        api = KubectlApi(run.kubectl, run.kubeconfig, dry_run)
        self._lock = NodeLock(api, run.node, self._kind.name, pid)
        self._on_host = on_host
        self._say = say
        self._dry_run = dry_run

    def begin(self, break_lock: bool = False) -> None:
        """Locks the node, and adds the agent's status and the baseline to `run`."""
        is_resumed = self._lock.acquire(break_lock)
        flags = {"--resumed": is_resumed, "--dry-run": self._dry_run}
        found = self._on_host(["node", "baseline", f"--job={self._kind.name}", *_chosen(flags)])
        self.run = replace(self.run, status=found["status"], baseline=found["baseline"])

    def prepare(
        self, evict_all: bool = False, evict: Collection[str] = (), idle_timeout: int = 120
    ) -> None:
        """Makes the node ready for the change. A role calls this only if the node will change.

        It cordons the node, and evicts all pods or those named in `evict`. If the rollout needs a
        pause, it then pauses the agent and waits until no job has the driver open.
        """
        if evict_all or evict:
            self._drain(() if evict_all else evict)
        else:
            self._record(self._lock.cordon())
        if self._kind.pause_reason and not self._dry_run:
            # Someone else's pause serves as well, and replacing it would lose its reason and end.
            if self._pause_reason() is None:
                reason = f"--reason={self._kind.pause_reason}"
                self._change_host("pause", f"--for={PAUSE_DURATION}", reason)
            self._change_host("driver", "wait-idle", f"--timeout={idle_timeout}")

    def resume(self) -> None:
        """Ends this rollout's pause, even one that a killed run has left, and nobody else's."""
        if self._kind.pause_reason and not self._dry_run:
            # An agent that does not answer or stays paused is reported by `verify`.
            with contextlib.suppress(GpunodeError):
                if self._pause_reason() == self._kind.pause_reason:
                    self._change_host("resume")

    def verify(self, expected_gpus: int, timeout: int, check_cluster: bool) -> dict[str, Any]:
        """Waits until the node meets the postcondition, and returns the agent's `status` then.

        `expected_gpus` applies where the baseline has no GPU. The status is empty if there is
        nothing to check.
        """
        if self._kind.postcondition is Postcondition.NOTHING or self._dry_run:
            return {"status": {}}
        expectation = expectation_after(self._kind.postcondition, self.run.baseline, expected_gpus)
        flags = {"--allow-shadow": expectation.allow_shadow, "--no-cluster": not check_cluster}
        arguments = [f"--expected-gpus={expectation.gpus}", f"--timeout={timeout}", *_chosen(flags)]
        arguments += [f"--may-be-empty={name}" for name in expectation.may_be_empty]
        status = self._on_host(["node", "verify", *arguments])
        if self._kind.postcondition is Postcondition.NOTHING_LOST:
            kept = set(lasting_state(status))
            if lost := [item for item in lasting_state(self.run.baseline) if item not in kept]:
                raise GpunodeError(f"this version of the agent no longer has {', '.join(lost)}")
        self._say(status["summary"])
        return {"status": status}

    def finish(self) -> None:
        """Unlocks the node, and uncordons it unless another rollout or a person cordoned it."""
        self._record(self._lock.release())

    def fail(self, reason: str) -> None:
        """Ends the rollout's pause, and unlocks the node. It stays cordoned, with the reason."""
        try:
            self.resume()
        finally:  # The reason must reach the Node even if the host cannot be reached.
            self._record(self._lock.release(reason or "unknown"))

    def switch_off(self, timeout: int, preview: bool = False) -> dict[str, Any]:
        """Takes the old GPU stack off the node for a migration. Returns what was there before."""
        lock = self._lock.as_dry_run() if preview else self._lock
        before = operands.describe_stack(lock)
        return before | self._report(operands.switch_off(lock, timeout), preview)

    def switch_on(self, preview: bool = False) -> dict[str, Any]:
        """Brings the old GPU stack back for a rollback."""
        lock = self._lock.as_dry_run() if preview else self._lock
        return self._report(operands.switch_on(lock), preview)

    def _drain(self, pods: Collection[str]) -> None:
        options = pods, self.run.drain_force, self.run.drain_timeout
        if not self._dry_run:  # A drain can take long, so first show what it will wait for.
            self._record(drain(self._lock.as_dry_run(), *options), preview=True)
        self._record(drain(self._lock, *options))

    def _pause_reason(self) -> str | None:
        pause = self._on_host(["status"])["maintenance"]
        return str(pause["reason"]) if pause else None

    def _change_host(self, *arguments: str) -> None:
        report = self._on_host(list(arguments))
        self._record(Changes(actions=report["actions"], notes=report["notes"]))

    def _report(self, changes: Changes, preview: bool) -> dict[str, Any]:
        self._record(changes, preview)
        return {"has_changes": changes.changed}

    def _record(self, changes: Changes, preview: bool = False) -> None:
        self.changed |= changes.changed and not preview
        verb = "Would" if preview or self._dry_run else "Done:"
        actions = [f"{verb} {action}" for action in changes.actions]
        for line in (*actions, *changes.warnings, *changes.notes):
            self._say(line)


def expectation_after(
    postcondition: Postcondition, baseline: AgentStatus, default_gpus: int
) -> Expectation:
    """Returns what a node with this baseline must show. A fault from before does not fail it."""
    gpus = baseline.get("gpus", ())
    if postcondition is Postcondition.ALL_GPUS_BACK:
        return Expectation(sum(not _awaits_release(gpu) for gpu in gpus))
    resources = baseline.get("resources", ())
    return Expectation(
        gpus=sum(bool(gpu["healthy"]) for gpu in gpus) if gpus else default_gpus,
        may_be_empty=[resource["name"] for resource in resources if not resource["healthy"]],
        allow_shadow=postcondition is Postcondition.NOTHING_LOST,
    )


def lasting_state(status: AgentStatus) -> Iterator[str]:
    """Yields what an upgrade of the agent must keep: resources, device IDs and lasting faults.

    Other faults may end by themselves at any time.
    """
    for resource in status.get("resources", ()):
        yield f"{resource['total']} of {resource['name']}"
    for gpu in status.get("gpus", ()):
        yield gpu["id"]
        yield from (partition["id"] for partition in gpu["slices"])
        for verdict in gpu["verdicts"]:
            if verdict["withdrawal"] in (Withdrawal.UNTIL_PROOF, Withdrawal.UNTIL_RELEASE):
                yield f"{verdict['id']} on {gpu['id']}"


def _awaits_release(gpu: dict[str, Any]) -> bool:
    return any(verdict["withdrawal"] == Withdrawal.UNTIL_RELEASE for verdict in gpu["verdicts"])


def _chosen(flags: dict[str, bool]) -> list[str]:
    return [flag for flag, is_set in flags.items() if is_set]
