"""One run's hold on a node: its lock, its cordon, and the reason if it does not end well."""

import contextlib
import json
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunode.fleet.cluster import MANAGER, Cluster, Object, node_path, put
from gpunode.host.boot import boot_id
from gpunode.host.changes import Changes
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import timestamp

LOCK = "gpunode/run"
CORDONED_BY = "gpunode/cordoned-by"
UNFINISHED = "gpunode/unfinished-"
# From its last step. It outlasts a driver's download, its build and a reboot.
LEASE_SECONDS = 3 * 3600
MAX_REASON_LENGTH = 1000


@dataclass(frozen=True)
class Claim:
    cluster: Cluster
    node: str
    job: str
    # The playbook's process on this controller.
    pid: int

    def take(self, by_force: bool) -> bool:
        """Returns whether an earlier run of the job has left the node half done."""

        def lock(node: Object) -> None:
            holder = _holder(node)
            if holder and not by_force and not self._is_ours(holder) and _is_alive(holder):
                raise GpunodeError(
                    f"{self.node} is taken by {holder['job']} (pid {holder['pid']} on "
                    f"{holder['controller']}), until {timestamp(holder['until'])} at the latest. "
                    "If that run is dead, set gpunode_fleet_break_lock."
                )
            self._renew(node, 0)

        self.cluster.edit(node_path(self.node), lock)
        return UNFINISHED + self.job in _annotations(self.cluster.get(node_path(self.node)))

    def confirm(self, seconds: float) -> None:
        """Before a step that may take so long."""

        def renew(node: Object) -> None:
            self._require_lock(node)
            self._renew(node, seconds)

        self.cluster.edit(node_path(self.node), renew)

    def cordon(self) -> Changes:
        changes = Changes()

        def close(node: Object) -> None:
            self._require_lock(node)
            changes.actions = [] if node["spec"].get("unschedulable") else [f"cordon {self.node}"]
            if (jobs := _cordoning_jobs(node)) or changes.actions:
                node["spec"]["unschedulable"] = True
                _set_cordoning_jobs(node, jobs | {self.job})
            # Written now, since a run that is killed writes nothing more.
            self._note(node, f"begun at {timestamp(time.time())}, and not ended")

        self.cluster.edit(node_path(self.node), close)
        return changes

    def finish(self, failure: str | None) -> Changes:
        changes = Changes()

        def release(node: Object) -> None:
            self._require_lock(node)
            put(node["metadata"], "annotations", LOCK, None)
            self._note(node, failure and " ".join(failure.split())[:MAX_REASON_LENGTH])
            changes.actions, changes.notes = [], []
            jobs = _cordoning_jobs(node)
            _set_cordoning_jobs(node, jobs if failure else jobs - {self.job})
            if jobs == {self.job} and not failure:
                del node["spec"]["unschedulable"]
                changes.actions.append(f"uncordon {self.node}")
            elif node["spec"].get("unschedulable"):
                cause = " and ".join(sorted(_cordoning_jobs(node))) or "someone else"
                changes.notes.append(f"{self.node} stays cordoned, for {cause}.")

        self.cluster.edit(node_path(self.node), release)
        return changes

    def _is_ours(self, holder: Any) -> bool:
        return (holder["place"], holder["pid"]) == (_place(), self.pid)

    def _require_lock(self, node: Object) -> None:
        if not self.cluster.dry_run and not ((holder := _holder(node)) and self._is_ours(holder)):
            raise GpunodeError(f"{self.node} is no longer this run's: another has broken its lock")

    def _renew(self, node: Object, seconds: float) -> None:
        holder = {"job": self.job, "controller": socket.gethostname(), "place": _place()}
        until = int(time.time() + seconds + LEASE_SECONDS)
        text = json.dumps({**holder, "pid": self.pid, "until": until})
        put(node["metadata"], "annotations", LOCK, text)

    def _note(self, node: Object, reason: str | None) -> None:
        put(node["metadata"], "annotations", UNFINISHED + self.job, reason)


def _holder(node: Object) -> Any:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        holder = json.loads(node["metadata"]["annotations"][LOCK])
        texts = {key: str(holder[key]) for key in ("job", "controller", "place")}
        return {**texts, "pid": int(holder["pid"]), "until": int(holder["until"])}
    return None


def _is_alive(holder: Any) -> bool:
    """A run on another controller counts as alive until its lease ends."""
    if holder["place"] != _place():
        return bool(time.time() < holder["until"])
    try:
        os.kill(holder["pid"], 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError) and time.time() < holder["until"]
    return True


def _place() -> str:
    """Where a pid means the same process."""
    namespace = Path("/proc/self/ns/pid")
    number = namespace.stat().st_ino if namespace.exists() else 0
    return f"{boot_id(Root()) or socket.gethostname()} {number}"


def _annotations(node: Object) -> dict[str, str]:
    return dict(node["metadata"].get("annotations") or {})


def _cordoning_jobs(node: Object) -> set[str]:
    """Those that still need the cordon. None if it was lifted, even if made again by hand."""
    setters = (
        each["manager"]
        for each in node["metadata"].get("managedFields", ())
        if "f:unschedulable" in each.get("fieldsV1", {}).get("f:spec", ())
    )
    is_ours = node["spec"].get("unschedulable") and all(s == MANAGER for s in setters)
    return set(_annotations(node).get(CORDONED_BY, "").split()) if is_ours else set()


def _set_cordoning_jobs(node: Object, jobs: set[str]) -> None:
    put(node["metadata"], "annotations", CORDONED_BY, " ".join(sorted(jobs)) or None)
