"""The lock that gives one rollout a node, with its cordon and the reason if it fails.

All of this is stored in the Node's annotations, so it outlasts a run that is killed.
"""

import contextlib
import json
import os
import re
import socket
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpunode.host.boot import boot_id
from gpunode.host.changes import Changes
from gpunode.k8s.api import FIELD_MANAGER, Api, Object, node_path, set_entry
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import timestamp

NODE_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
# The annotations: the lock's owner, the rollouts that need the cordon, and why one did not finish.
LOCK = "gpunode/run"
CORDONED_BY = "gpunode/cordoned-by"
UNFINISHED = "gpunode/unfinished-"
# The lease runs from the last renewal. It outlasts a driver's download, its build and a reboot.
LEASE_SECONDS = 3 * 3600
MAX_REASON_LENGTH = 1000


@dataclass(frozen=True)
class _Owner:
    """The run that has the lock. These fields are the JSON format of the annotation."""

    job: str
    # The name of the machine on which the run's process is.
    controller: str
    # That machine's boot and PID namespace, within which `pid` means the same process.
    place: str
    pid: int
    # When the lease ends, in seconds since 1970.
    until: int

    @property
    def is_alive(self) -> bool:
        """Whether the run may still be going. One on another machine may, until its lease ends."""
        has_lease = time.time() < self.until
        if self.place != _this_place():
            return has_lease
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return has_lease and not isinstance(error, ProcessLookupError)
        return True


@dataclass(frozen=True)
class NodeLock:
    """One run's lock on one node. It keeps no state, so each step of a run can make its own."""

    api: Api
    node: str
    # The kind of rollout, such as `upgrade`. The annotation and `--job` have this name for it.
    job: str
    # The process on this machine that lasts as long as the run, such as ansible-playbook.
    pid: int

    def __post_init__(self) -> None:
        # The name may come from the host, and goes into the paths of requests.
        if not re.fullmatch(NODE_NAME, self.node):
            raise GpunodeError(f"{self.node!r} is not a Node's name")

    def as_dry_run(self) -> "NodeLock":
        """Returns a copy through which nothing is changed."""
        return replace(self, api=self.api.as_dry_run())

    def acquire(self, by_force: bool = False) -> bool:
        """Takes the lock, and returns whether an earlier run of this rollout is unfinished."""

        def lock(node: Object) -> None:
            owner = _owner(node)
            if owner and not by_force and not self._is_this_run(owner) and owner.is_alive:
                raise GpunodeError(
                    f"{self.node} is locked by the rollout {owner.job} (pid {owner.pid} on "
                    f"{owner.controller}), until {timestamp(owner.until)} at the latest. "
                    "If that run is dead, set gpunode_fleet_break_lock."
                )
            self._write_lock(node, 0)

        self.api.edit(node_path(self.node), lock)
        return UNFINISHED + self.job in _annotations(self.api.get(node_path(self.node)))

    def renew(self, seconds: float) -> None:
        """Extends the lease before a step that may take `seconds`. Raises if the lock is lost."""

        def extend(node: Object) -> None:
            self._require_lock(node)
            self._write_lock(node, seconds)

        self.api.edit(node_path(self.node), extend)

    def cordon(self) -> Changes:
        """Cordons the node for this rollout. A cordon that someone else has made stays theirs."""
        changes = Changes()

        def mark(node: Object) -> None:
            self._require_lock(node)
            changes.actions = [] if node["spec"].get("unschedulable") else [f"cordon {self.node}"]
            if (rollouts := _cordoning_rollouts(node)) or changes.actions:
                node["spec"]["unschedulable"] = True
                _set_cordoning_rollouts(node, rollouts | {self.job})
            # A run that is killed writes nothing more, so its reason is written in advance.
            self._write_reason(node, f"started at {timestamp(time.time())}, and has not finished")

        self.api.edit(node_path(self.node), mark)
        return changes

    def release(self, failure: str | None = None) -> Changes:
        """Releases the lock, and uncordons the node if no other rollout needs the cordon.

        With a `failure`, the cordon stays and that reason is recorded on the Node.
        """
        changes = Changes()

        def unlock(node: Object) -> None:
            self._require_lock(node)
            set_entry(node["metadata"], "annotations", LOCK, None)
            self._write_reason(node, failure and " ".join(failure.split())[:MAX_REASON_LENGTH])
            changes.actions, changes.notes = [], []
            rollouts = _cordoning_rollouts(node)
            _set_cordoning_rollouts(node, rollouts if failure else rollouts - {self.job})
            if rollouts == {self.job} and not failure:
                del node["spec"]["unschedulable"]
                changes.actions.append(f"uncordon {self.node}")
            elif node["spec"].get("unschedulable"):
                cause = " and ".join(sorted(_cordoning_rollouts(node))) or "someone else"
                changes.notes.append(f"{self.node} stays cordoned, for {cause}.")

        self.api.edit(node_path(self.node), unlock)
        return changes

    def _is_this_run(self, owner: _Owner | None) -> bool:
        return owner is not None and (owner.place, owner.pid) == (_this_place(), self.pid)

    def _require_lock(self, node: Object) -> None:
        if not self.api.dry_run and not self._is_this_run(_owner(node)):
            raise GpunodeError(f"this run has lost its lock on {self.node} to another run")

    def _write_lock(self, node: Object, seconds: float) -> None:
        until = int(time.time() + seconds + LEASE_SECONDS)
        owner = _Owner(self.job, socket.gethostname(), _this_place(), self.pid, until)
        set_entry(node["metadata"], "annotations", LOCK, json.dumps(asdict(owner)))

    def _write_reason(self, node: Object, reason: str | None) -> None:
        set_entry(node["metadata"], "annotations", UNFINISHED + self.job, reason)


def _owner(node: Object) -> _Owner | None:
    """Returns the lock's owner, or None if there is no lock or its annotation is damaged."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        stored = json.loads(node["metadata"]["annotations"][LOCK])
        job, controller, place = (str(stored[key]) for key in ("job", "controller", "place"))
        return _Owner(job, controller, place, int(stored["pid"]), int(stored["until"]))
    return None


def _this_place() -> str:
    namespace = Path("/proc/self/ns/pid")
    number = namespace.stat().st_ino if namespace.exists() else 0
    return f"{boot_id(Root()) or socket.gethostname()} {number}"


def _annotations(node: Object) -> dict[str, str]:
    return dict(node["metadata"].get("annotations") or {})


def _cordoning_rollouts(node: Object) -> set[str]:
    """Returns the rollouts that still need the cordon.

    There are none once someone has uncordoned the node, even if they have cordoned it again.
    """
    managers = (
        entry["manager"]
        for entry in node["metadata"].get("managedFields", ())
        if "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", ())
    )
    is_ours = node["spec"].get("unschedulable") and all(name == FIELD_MANAGER for name in managers)
    return set(_annotations(node).get(CORDONED_BY, "").split()) if is_ours else set()


def _set_cordoning_rollouts(node: Object, rollouts: set[str]) -> None:
    set_entry(node["metadata"], "annotations", CORDONED_BY, " ".join(sorted(rollouts)) or None)
