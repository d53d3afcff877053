"""Other device plugins that serve the same GPUs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.kubelet.sockets import KUBELET_SOCKET, FileIdentity, identity, probe
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore

# Kubelet must have seen the rival go before we come, or an older one drops us with it.
SETTLE_TIME = 2
# A kubelet that starts deletes every socket, and the rival takes a while to make its own again.
RESTART_GRACE = 30


def find_conflicts(
    root: Root, patterns: Mapping[str, str | re.Pattern[str]]
) -> Iterator[tuple[str, str]]:
    """Each vendor and socket where a rival listens. `patterns` has their names by vendor."""
    for name in root.names(PLUGIN_DIRECTORY) or ():
        path = f"{PLUGIN_DIRECTORY}/{name}"
        for vendor, pattern in patterns.items():
            if re.fullmatch(pattern, name) and _is_alive(root, path):
                yield vendor, path


def _is_alive(root: Root, path: str) -> bool:
    try:
        probe(root.path(path))
    except OSError as error:
        # Our own lack of descriptors, or its full queue, is no sign that it has gone.
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True


@dataclass(frozen=True)
class _Sighting:
    path: str
    time: float
    kubelet: FileIdentity


class ConflictWatch:
    def __init__(
        self, root: Root, patterns: Mapping[str, str], statuses: StatusStore, clock: Clock
    ) -> None:
        self._root = root
        # Or they would be compiled when kubelet's socket appears, and delay our first list.
        self._patterns = {vendor: re.compile(pattern) for vendor, pattern in patterns.items()}
        self._statuses = statuses
        self._clock = clock
        self._last: dict[str, _Sighting] = {}

    def refresh(self) -> None:
        now, status = self._clock.now(), self._statuses.value
        kubelet = identity(self._root.path(f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}"))
        for vendor, path in find_conflicts(self._root, self._patterns):
            self._last[vendor] = _Sighting(path, now, kubelet)
        rivals = {
            vendor: last.path
            for vendor, last in self._last.items()
            if now - last.time < (SETTLE_TIME if kubelet == last.kubelet else RESTART_GRACE)
        }
        if rivals != status.conflicts:
            self._statuses.conflicts.set(rivals)
        served = {each.inventory.vendor for each in status.snapshot.resources.values()}
        unexpected = () if status.snapshot.is_shadow else served & rivals.keys()
        self._statuses.set_problems(
            "rivals", *(_rival(rivals[each]) for each in sorted(unexpected))
        )


def _rival(path: str) -> Problem:
    seen = f"another GPU device plugin listens on {path}, so gpunode waits"
    fix = "Run playbooks/migrate.yml, or stop that plugin. gpunode then registers by itself."
    return Problem(problem_ids.KUBELET_RIVAL_PLUGIN, Severity.WARNING, seen, fix)
