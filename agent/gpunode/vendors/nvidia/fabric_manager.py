"""Finds out whether Fabric Manager is running, in a systemd unit or in a container."""

from gpunode.host.processes import Process, processes
from gpunode.util.root import Root

# /proc cuts a name to 15 characters.
PROCESS_NAME = "nv-fabricmanage"


class FabricManager:
    """Keeps track of Fabric Manager's process."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._process: Process | None = None

    def is_running(self) -> bool:
        """Returns whether it is running. /proc is searched only if the last one found is gone."""
        if not self._process or self._process.name != PROCESS_NAME:
            found = (process for process in processes(self._root) if process.name == PROCESS_NAME)
            self._process = next(found, None)
        return self._process is not None
