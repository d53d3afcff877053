"""Detects conflicting device plugins, which advertise the same GPUs as gpunode."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.kubelet.sockets import KUBELET_SOCKET, FileIdentity, identity, probe
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore

# Seconds to wait after a conflicting plugin has stopped. Kubelet must notice that before gpunode
# registers, because an older kubelet would otherwise drop both plugins.
SETTLE_TIME = 2
# Seconds to wait instead if kubelet has restarted. Kubelet deletes every socket when it starts, and
# the other plugin takes a while to create its own again.
RESTART_GRACE = 30


def find_conflicts(
    root: Root, patterns: Mapping[str, str | re.Pattern[str]]
) -> Iterator[tuple[str, str]]:
    """Yields the vendor and the socket path of each conflicting plugin that is listening.

    `patterns` has, by vendor, a regular expression for the names of such sockets.
    """
    for name in root.names(PLUGIN_DIRECTORY) or ():
        path = f"{PLUGIN_DIRECTORY}/{name}"
        for vendor, pattern in patterns.items():
            if re.fullmatch(pattern, name) and _is_alive(root, path):
                yield vendor, path


def _is_alive(root: Root, path: str) -> bool:
    try:
        probe(root.path(path))
    except OSError as error:
        # Other errors, such as our lack of descriptors or its full queue, do not mean it has gone.
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True


@dataclass(frozen=True)
class _LastSeen:
    """When a conflicting plugin was last seen listening, and under which run of kubelet."""

    path: str
    time: float
    kubelet: FileIdentity


class ConflictWatch:
    """Keeps `Status.conflicts` up to date. gpunode does not register while it has a conflict."""

    def __init__(
        self, root: Root, patterns: Mapping[str, str], statuses: StatusStore, clock: Clock
    ) -> None:
        self._root = root
        # Compiling these later, when kubelet's socket appears, would delay our first device list.
        self._patterns = {vendor: re.compile(pattern) for vendor, pattern in patterns.items()}
        self._statuses = statuses
        self._clock = clock
        self._last: dict[str, _LastSeen] = {}

    def refresh(self) -> None:
        """Checks the plugin directory, and reports each conflict that keeps a resource waiting."""
        now, status = self._clock.now(), self._statuses.value
        kubelet = identity(self._root.path(f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}"))
        for vendor, path in find_conflicts(self._root, self._patterns):
            self._last[vendor] = _LastSeen(path, now, kubelet)
        conflicts = {
            vendor: last.path
            for vendor, last in self._last.items()
            if now - last.time < (SETTLE_TIME if kubelet == last.kubelet else RESTART_GRACE)
        }
        if conflicts != status.conflicts:
            self._statuses.conflicts.set(conflicts)
        vendors = {resource.inventory.vendor for resource in status.snapshot.resources.values()}
        waiting = () if status.snapshot.is_shadow else vendors & conflicts.keys()
        problems = (_conflict_problem(conflicts[vendor]) for vendor in sorted(waiting))
        self._statuses.set_problems("conflicting plugins", *problems)


def _conflict_problem(path: str) -> Problem:
    seen = f"another GPU device plugin listens on {path}, so gpunode does not register with kubelet"
    fix = "Run playbooks/migrate.yml, or stop that plugin. gpunode then registers by itself."
    return Problem(problem_ids.KUBELET_RIVAL_PLUGIN, Severity.WARNING, seen, fix)
