"""A scratch root that exposes only the kernel's and the driver's files of the host."""

import contextlib
import os
import posixpath
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from gpunode.host import devices
from gpunode.host.processes import processes
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel, vgpu
from gpunode.vendors.nvidia.crosscheck.host import CheckedHost
from gpunode.vendors.nvidia.driver_files import EGL_PLATFORMS, HOST_LIBRARIES
from gpunode.vendors.nvidia.fabric_manager import PROCESS_NAME
from gpunode.vendors.nvidia.library import LOADER_CACHE, SONAME

# The host paths that the agent can see. It writes to none of them, and they include no kubelet,
# container runtime, modprobe or systemctl.
VISIBLE_PATHS = re.compile(
    r"/sys/.*|/dev/kmsg|/proc/(driver/nvidia.*|devices|sys/kernel/.*|\d+/comm)"
    r"|/(usr|lib\w*|s?bin|etc/(alternatives|OpenCL|vulkan))/.*(nvidia|cuda|libnv).*"
)
LISTED = (*HOST_LIBRARIES, *(f"{place}/vdpau" for place in HOST_LIBRARIES), EGL_PLATFORMS)


@dataclass(frozen=True)
class ScratchRoot(Root):
    """A root whose device nodes are plain files that hold the host's device numbers."""

    host: Root = Root()  # noqa: RUF009 (it is frozen)
    library_directory: str | None = None
    has_own_loader_cache: bool = False

    @classmethod
    def of(cls, target: CheckedHost, directory: Path) -> "ScratchRoot":
        is_uncached = target.uncached_directory() is not None
        return cls(directory, target.root, target.library_directory(), is_uncached)

    def path(self, host_path: str) -> Path:
        return self.host.path(host_path) if self._is_visible(host_path) else super().path(host_path)

    def names(self, host_path: str) -> list[str] | None:
        if host_path == "/proc":
            return [
                str(process.pid) for process in processes(self.host) if process.name == PROCESS_NAME
            ]
        return super().names(host_path)

    def make_device(self, host_path: str, number: int) -> None:
        super().path(host_path).write_text(str(number))

    def device_number(self, host_path: str) -> int | None:
        number = self.read(host_path) or ""
        return int(number) if number.isdecimal() else None

    def populate(self) -> None:
        """Does in the scratch directory what `gpunode prepare` does on a host."""
        graphics = (f"/dev/dri/{name}" for name in self.host.names("/dev/dri") or ())
        for node in (*kernel.existing_nodes(self.host), *graphics):
            if (number := self.host.device_number(node)) is not None:
                status = self.host.path(node).stat()
                mode = stat.S_IMODE(status.st_mode) | stat.S_IRUSR
                devices.create_node(self, node, number, devices.Access(mode))
                devices.create_symlink(self, node, number)
                with contextlib.suppress(OSError):  # Only root may choose any group.
                    os.chown(self.path(node), -1, status.st_gid)
        vgpu.save_config_spaces(self, (gpu.address for gpu in kernel.find_host_gpus(self)))
        if self.has_own_loader_cache:
            self.path(LOADER_CACHE).parent.mkdir(exist_ok=True)
            self.path(LOADER_CACHE).write_text(f"{self.library_directory}/{SONAME}\0")

    def _is_visible(self, host_path: str) -> bool:
        if host_path == LOADER_CACHE:
            return not self.has_own_loader_cache
        parent, name = posixpath.split(host_path)
        is_library = parent == self.library_directory and name.startswith("lib")
        is_listed = host_path in (*LISTED, self.library_directory)
        return is_library or is_listed or bool(VISIBLE_PATHS.fullmatch(host_path))
