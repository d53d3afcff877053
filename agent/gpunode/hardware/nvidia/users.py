"""Who would be harmed by a change to the driver, a reboot or a reload of systemd."""

from collections.abc import Iterable

from gpunode.base.root import Root
from gpunode.base.text import listed, printable
from gpunode.hardware.nvidia import fabric_manager, kernel
from gpunode.host.containers import exposed_to_reload
from gpunode.host.processes import Process, processes

# As /proc has them, cut to 15 characters. Each holds the GPUs for as long as it runs.
NVIDIA_DAEMONS = (
    fabric_manager.PROCESS_NAME,
    "nv-hostengine",
    "nvidia-cuda-mps",
    "nvidia-gridd",
    "nvidia-imex",
    "nvidia-persiste",
    "nvidia-powerd",
)
OWN_WORKER = "gpunode.hardware.nvidia.worker.session"


def jobs(root: Root) -> str | None:
    """Names the processes that have the GPUs open."""
    return _names(filter(_is_job, processes(root)))


def holders(root: Root) -> str | None:
    """Names those that stand in the way of a reset, which daemons do as well as jobs."""
    return _names(filter(_holds_a_node, processes(root)))


def reload_hazard(root: Root) -> str | None:
    # Not the others, such as nvidia-caps, which a hook mounts without granting access.
    nodes = [node for node in kernel.existing_nodes(root) if node[len("/dev/nvidia") :].isdecimal()]
    exposed = exposed_to_reload(root, nodes)
    return exposed and f"a reload of systemd would take the GPUs from the containers of {exposed}"


def _names(found: Iterable[Process]) -> str | None:
    ordered = sorted(found, key=lambda process: process.pid)
    return listed((f"{printable(each.name)} (pid {each.pid})" for each in ordered), 16) or None


def _holds_a_node(process: Process) -> bool:
    return any(path.startswith("/dev/nvidia") for path in process.open_files().values())


def _is_job(process: Process) -> bool:
    if not _holds_a_node(process):
        return False
    return process.name not in NVIDIA_DAEMONS and OWN_WORKER not in process.read("cmdline")
