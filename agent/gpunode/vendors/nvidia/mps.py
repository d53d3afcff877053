"""Runs NVIDIA's Multi-Process Service (MPS), with one control daemon for each GPU.

Each daemon has its own systemd unit, so that its clients are affected neither by a restart of the
agent nor by a change to another GPU.
"""

import os
import shutil
from pathlib import Path

from gpunode.host import programs
from gpunode.model import ContainerEdits, Device, Gpu, Mount
from gpunode.util.deadline import MAX_DELAY
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import PODS_DIRECTORY, Root
from gpunode.util.text import version_key
from gpunode.vendors.nvidia.topology import COMPUTE_CAPABILITY

CONTROL = "nvidia-cuda-mps-control"
# The unit gpunode-mps@.service repeats these paths.
DIRECTORY = f"{PODS_DIRECTORY}/mps"
SHARED_MEMORY = "/dev/shm/gpunode-mps"
TIMEOUT = 5
UNIT_TIMEOUT = 40


class NvidiaMps:
    """The MpsControl interface for NVIDIA's GPUs."""

    def __init__(self, root: Root) -> None:
        self._root = root

    def refusal(self, gpu: Gpu, replicas: int) -> str | None:
        capability = version_key(gpu.topology.traits.get(COMPUTE_CAPABILITY, ""))
        limit = 16 if () < capability < (7, 5) else 48
        if gpu.topology.is_partitioned:
            return "MPS is not supported with MIG"
        return f"MPS allows this GPU at most {limit} replicas" if replicas > limit else None

    def started(self) -> list[str]:
        names = self._root.names(DIRECTORY) or ()
        return [name for name in names if self._root.exists(f"{DIRECTORY}/{name}/limits")]

    def keep_running(self, gpu: Gpu, replicas: int) -> None:
        if not gpu.memory_bytes:
            raise GpunodeError("the GPU's memory size is not known")
        if not programs.find(self._root, CONTROL):
            raise GpunodeError(f"{CONTROL} is not installed")
        percent, path = 100 // replicas, f"{DIRECTORY}/{gpu.id}/limits"
        # The daemon sees only this GPU, as its device 0.
        limits = (
            f"set_default_device_pinned_mem_limit 0 {(gpu.memory_bytes >> 20) // replicas}M\n"
            f"set_default_active_thread_percentage {percent}"
        )
        if limits_changed := self._root.read(path) != limits:
            self._make_directories(gpu.id)
            write_atomically(self._root.path(path), f"{limits}\n", durable=False)
        elif self._thread_percentage(gpu.id) == f"{percent}.0":
            return
        # A running daemon may have clients, so it is started but never restarted.
        self._systemctl("start", gpu.id)
        self._control(gpu.id, limits)
        # An MPS server keeps the limits that it started with. This stops each server as soon as it
        # has no clients.
        for pid in self._control(gpu.id, "get_server_list").split() if limits_changed else ():
            self._control(gpu.id, f"shutdown_server {pid}")
        if (answer := self._thread_percentage(gpu.id)) != f"{percent}.0":
            raise GpunodeError(f"its daemon answers {answer!r} when asked for its limit")

    def stop(self, gpu_id: str) -> None:
        self._systemctl("stop", gpu_id)
        for directory in (SHARED_MEMORY, DIRECTORY):
            shutil.rmtree(self._root.path(f"{directory}/{gpu_id}"), ignore_errors=True)

    def edits(self, device: Device, resource: str) -> ContainerEdits:
        pipes = f"/mps/{resource}/pipe"
        mounts = (
            Mount(pipes, f"{DIRECTORY}/{device.gpu_id}/pipe"),
            Mount("/dev/shm", f"{SHARED_MEMORY}/{device.gpu_id}"),
        )
        return ContainerEdits({"CUDA_MPS_PIPE_DIRECTORY": pipes}, mounts)

    def _make_directories(self, gpu_id: str) -> None:
        for name in ("pipe", "log"):
            make_public_directory(self._root.path(f"{DIRECTORY}/{gpu_id}/{name}"))
        parent = self._root.path(SHARED_MEMORY)
        parent.mkdir(0o700, parents=True, exist_ok=True)
        # Any user can create files in /dev/shm, so someone else may have made this directory.
        if parent.is_symlink() or parent.lstat().st_uid != os.geteuid():
            raise GpunodeError(f"{SHARED_MEMORY} belongs to another user. Delete it")
        (parent / gpu_id).mkdir(exist_ok=True)
        (parent / gpu_id).chmod(0o1777)

    def _thread_percentage(self, gpu_id: str) -> str:
        """Returns the daemon's thread limit, or the error if the daemon does not respond."""
        try:
            return self._control(gpu_id, "get_default_active_thread_percentage")
        except programs.ProgramStarvedError:
            raise
        except programs.ProgramError as error:
            return str(error)

    def _control(self, gpu_id: str, commands: str) -> str:
        """Sends commands to the GPU's control daemon, and returns its output."""
        pipes = self._root.path(f"{DIRECTORY}/{gpu_id}/pipe")
        result = programs.run(
            self._root,
            CONTROL,
            timeout=TIMEOUT,
            environment={"CUDA_MPS_PIPE_DIRECTORY": str(pipes)},
            stdin=f"{commands}\n",
            max_delay=MAX_DELAY,
            servers=_daemon_pids(pipes),
        )
        return result.stdout.strip()

    def _systemctl(self, verb: str, gpu_id: str) -> None:
        unit = f"gpunode-mps@{gpu_id}.service"
        programs.run(
            self._root, "systemctl", verb, "--", unit, timeout=UNIT_TIMEOUT, max_delay=MAX_DELAY
        )


def _daemon_pids(pipes: Path) -> list[int]:
    """Returns the control daemon's process ID, if its PID file has one.

    Pods can write to that directory, so a symlink, a FIFO or a large file there must do no harm.
    """
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(pipes / f"{CONTROL}.pid", flags)
        try:
            return [int(os.read(descriptor, 16))]
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return []
