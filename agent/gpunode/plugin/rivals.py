"""Other device plugins that serve the same GPUs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.kubelet.sockets import KUBELET_SOCKET, FileIdentity, identity, knock
from gpunode.model import Problem, Severity

# Kubelet must have seen the rival go before we come, or an older one drops us with it.
SETTLE_TIME = 2
# A kubelet that starts deletes every socket, and the rival takes a while to make its own again.
RESTART_GRACE = 30


def find_rivals(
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
        knock(root.path(path))
    except OSError as error:
        # Our own lack of descriptors, or its full queue, is no sign that it has gone.
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True


@dataclass(frozen=True)
class _Sighting:
    path: str
    time: float
    kubelet: FileIdentity


class RivalWatch:
    def __init__(self, root: Root, patterns: Mapping[str, str], board: Board, clock: Clock) -> None:
        self._root = root
        # Or they would be compiled when kubelet's socket appears, and delay our first list.
        self._patterns = {vendor: re.compile(pattern) for vendor, pattern in patterns.items()}
        self._board = board
        self._clock = clock
        self._last: dict[str, _Sighting] = {}

    def refresh(self) -> None:
        now, status = self._clock.now(), self._board.value
        kubelet = identity(self._root.path(f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}"))
        for vendor, path in find_rivals(self._root, self._patterns):
            self._last[vendor] = _Sighting(path, now, kubelet)
        rivals = {
            vendor: last.path
            for vendor, last in self._last.items()
            if now - last.time < (SETTLE_TIME if kubelet == last.kubelet else RESTART_GRACE)
        }
        if rivals != status.rivals:
            self._board.post(rivals=rivals)
        served = {each.inventory.vendor for each in status.snapshot.resources.values()}
        unexpected = () if status.snapshot.is_shadow else served & rivals.keys()
        self._board.report("rivals", *(_rival(rivals[each]) for each in sorted(unexpected)))


def _rival(path: str) -> Problem:
    seen = f"another GPU device plugin listens on {path}, so gpunode waits"
    fix = "Run playbooks/migrate.yml, or stop that plugin. gpunode then registers by itself."
    return Problem("kubelet.rival_plugin", Severity.WARNING, seen, fix)
