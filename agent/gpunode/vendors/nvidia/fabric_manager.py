"""Whether Fabric Manager runs, in a unit or in a container."""

from gpunode.host.processes import Process, processes
from gpunode.util.root import Root

# As /proc has it, cut to 15 characters.
PROCESS_NAME = "nv-fabricmanage"


class FabricManager:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._process: Process | None = None

    def runs(self) -> bool:
        """Searches the host's processes only while the one found before is gone."""
        if not self._process or self._process.name != PROCESS_NAME:
            found = (each for each in processes(self._root) if each.name == PROCESS_NAME)
            self._process = next(found, None)
        return self._process is not None
