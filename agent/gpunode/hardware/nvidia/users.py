"""Who would be harmed by a change to the driver, a reboot or a reload of systemd."""

from gpunode.base.root import Root
from gpunode.base.text import listed, printable
from gpunode.hardware.nvidia import kernel
from gpunode.host.containers import exposed_to_reload
from gpunode.host.processes import Process, processes

# As /proc has them, cut to 15 characters. Each holds the GPUs for as long as it runs.
NVIDIA_DAEMONS = (
    "nv-fabricmanage",
    "nv-hostengine",
    "nvidia-cuda-mps",
    "nvidia-gridd",
    "nvidia-imex",
    "nvidia-persiste",
    "nvidia-powerd",
)
OWN_WORKER = "gpunode.hardware.nvidia.nvml"


def jobs(root: Root) -> str | None:
    """Names the processes that have the GPUs open."""
    holders = sorted(filter(_is_job, processes(root)), key=lambda process: process.pid)
    return listed((f"{printable(each.name)} (pid {each.pid})" for each in holders), 16) or None


def reload_hazard(root: Root) -> str | None:
    # Not the others, such as nvidia-caps, which a hook mounts without granting access.
    nodes = [node for node in kernel.existing_nodes(root) if node[len("/dev/nvidia") :].isdecimal()]
    exposed = exposed_to_reload(root, nodes)
    return exposed and f"a reload of systemd would take the GPUs from the containers of {exposed}"


def _is_job(process: Process) -> bool:
    if not any(path.startswith("/dev/nvidia") for path in process.open_files().values()):
        return False
    return process.name not in NVIDIA_DAEMONS and OWN_WORKER not in process.read("cmdline")
