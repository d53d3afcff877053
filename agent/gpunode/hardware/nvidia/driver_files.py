"""The driver's libraries, programs and sockets, and where a container looks for them."""

import functools
import os
import posixpath
import re
from collections.abc import Iterator

from gpunode.base.root import Root
from gpunode.hardware.nvidia.library import LOADER_CACHE, find_library
from gpunode.host import programs
from gpunode.model import File

MULTIARCH = f"/usr/lib/{os.uname().machine}-linux-gnu"
# With no entry in its cache, glibc's loader searches the first on Debian and the second elsewhere.
CONTAINER_LIBRARIES = (MULTIARCH, "/usr/lib64")
HOST_LIBRARIES = (f"{MULTIARCH}/nvidia/current", MULTIARCH, "/usr/lib64", "/usr/lib")
CUDA = "libcuda.so.1"
LIBRARY_NAME = re.compile(r"lib(cuda|nv|\w+_nvidia).*\.so(\.|$)")
# The one library whose name does not carry the driver's version.
UNVERSIONED = "libnvidia-nvvm70.so."
PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
)
SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")
# These tell OpenCL, EGL, Vulkan and OptiX where the driver is.
DATA = (
    "/etc/OpenCL/vendors/nvidia.icd",
    "/etc/vulkan/icd.d/nvidia_icd.json",
    "/etc/vulkan/implicit_layer.d/nvidia_layers.json",
    "/usr/share/vulkan/icd.d/nvidia_icd.json",
    "/usr/share/vulkan/implicit_layer.d/nvidia_layers.json",
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "/usr/share/nvidia/nvoptix.bin",
)


def driver_files(root: Root, version: str) -> tuple[File, ...]:
    files = list(_libraries(root, version, _changed_at(root, LOADER_CACHE, *HOST_LIBRARIES)))
    for name in PROGRAMS:
        # Debian's own place, which has no link in /usr/bin until an alternative is chosen.
        if path := programs.find(root, name) or programs.find(
            root, f"/usr/lib/nvidia/current/{name}"
        ):
            files.append(File(path, (f"/usr/bin/{name}",), name))
    files += existing(root, *DATA)
    files += existing(root, *SOCKETS, is_writable=True)
    return tuple(files)


def existing(root: Root, *paths: str, is_writable: bool = False) -> Iterator[File]:
    for path in filter(root.exists, paths):
        yield File(path, (path,), path[1:].replace("/", "_"), is_writable)


def _changed_at(root: Root, *paths: str) -> tuple[int, ...]:
    return tuple(root.path(path).stat().st_mtime_ns for path in paths if root.exists(path))


@functools.lru_cache(maxsize=1)
def _libraries(root: Root, version: str, _fingerprint: object) -> tuple[File, ...]:
    """Each under the names by which it is loaded, since nothing will make links for it."""
    nvml = find_library(root)
    directories = [*HOST_LIBRARIES, *([posixpath.dirname(nvml.path)] if nvml else [])]
    targets: dict[str, str] = {}
    for directory in directories:
        for name in filter(LIBRARY_NAME.match, root.names(directory) or ()):
            target = root.resolve(f"{directory}/{name}")
            is_ours = target.endswith(f".so.{version}") or UNVERSIONED in target
            if is_ours and root.exists(target):
                targets.setdefault(name, target)
    # A library that has a numbered link is never loaded by its full name.
    linked = {
        posixpath.basename(target)
        for name, target in targets.items()
        if ".so." in name and name != posixpath.basename(target)
    }
    return tuple(
        File(
            target,
            tuple(f"{directory}/{name}" for directory in CONTAINER_LIBRARIES),
            name.replace(version, "current"),
        )
        for name, target in targets.items()
        if name not in linked
    )
