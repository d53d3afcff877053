"""The driver's libraries, programs and sockets, and where a container looks for them."""

import functools
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpunode.host import programs
from gpunode.model import DriverFile
from gpunode.util.root import Root
from gpunode.vendors.nvidia.library import LOADER_CACHE, find_library

MULTIARCH = f"/usr/lib/{os.uname().machine}-linux-gnu"
# With no entry in its cache, glibc's loader searches the first on Debian and the second elsewhere.
CONTAINER_LIBRARIES = (MULTIARCH, "/usr/lib64")
HOST_LIBRARIES = (f"{MULTIARCH}/nvidia/current", MULTIARCH, "/usr/lib64", "/usr/lib")
CUDA = "libcuda.so.1"
LIBRARY_NAME = re.compile(r"lib(cuda|nv|\w+_nvidia).*\.so(\.|$)")
# The libraries whose names do not carry the driver's version.
UNVERSIONED = re.compile(r"/libnvidia-(nvvm70|egl-[a-z0-9]+)\.so\.")
# Other libraries load these by a path below their own directory, and not through the loader.
BACKENDS = {
    "libnvidia-allocator.so.1": "gbm/nvidia-drm_gbm.so",
    "libvdpau_nvidia.so.1": "vdpau/libvdpau_nvidia.so.1",
}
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
# EGL's platforms for GBM, Wayland and X11 each have a file here.
EGL_PLATFORMS = "/usr/share/egl/egl_external_platform.d"


def driver_files(root: Root, version: str) -> tuple[DriverFile, ...]:
    changed_at = _changed_at(root, LOADER_CACHE, f"{MULTIARCH}/vdpau", *HOST_LIBRARIES)
    files = list(_libraries(root, version, changed_at))
    for name in PROGRAMS:
        # Debian's own place, which has no link in /usr/bin until an alternative is chosen.
        if path := programs.find(root, name) or programs.find(
            root, f"/usr/lib/nvidia/current/{name}"
        ):
            files.append(DriverFile(path, (f"/usr/bin/{name}",), name))
    files += existing(root, *DATA)
    platforms = (name for name in root.names(EGL_PLATFORMS) or () if "nvidia" in name)
    files += existing(root, *(f"{EGL_PLATFORMS}/{name}" for name in platforms))
    sockets = existing(root, *(path for path in SOCKETS if _is_socket(root, path)))
    return (*files, *(replace(socket, is_socket=True) for socket in sockets))


def libraries_in(directory: str, files: Iterable[DriverFile]) -> tuple[DriverFile, ...]:
    """Returns the libraries among the files, each to be mounted in this directory alone."""
    places = ((file, *posixpath.split(file.container_paths[0])) for file in files)
    return tuple(
        replace(file, container_paths=(f"{directory}/{name}",))
        for file, usual_directory, name in places
        if usual_directory == MULTIARCH
    )


def _is_socket(root: Root, path: str) -> bool:
    """A link does not count, since the daemon's user could point one at any file of the host."""
    try:
        return stat.S_ISSOCK(root.path(path).lstat().st_mode)
    except OSError:
        return False


def existing(root: Root, *paths: str) -> Iterator[DriverFile]:
    for path in filter(root.exists, paths):
        yield DriverFile(path, (path,), path[1:].replace("/", "_"))


def _changed_at(root: Root, *paths: str) -> tuple[int, ...]:
    return tuple(root.path(path).stat().st_mtime_ns for path in paths if root.exists(path))


@functools.lru_cache(maxsize=1)
def _libraries(root: Root, version: str, _fingerprint: object) -> tuple[DriverFile, ...]:
    """Each under the names by which it is loaded, since nothing will make links for it."""
    nvml = find_library(root)
    directories = [*HOST_LIBRARIES, *([posixpath.dirname(nvml.path)] if nvml else [])]
    targets: dict[str, str] = {}
    for directory in (*directories, *(f"{directory}/vdpau" for directory in directories)):
        for name in filter(LIBRARY_NAME.match, root.names(directory) or ()):
            target = root.resolve(f"{directory}/{name}")
            is_ours = target.endswith(f".so.{version}") or UNVERSIONED.search(target)
            if is_ours and root.exists(target):
                targets.setdefault(name, target)
    # Linking with -lcuda needs this name, which some packages leave to their -dev counterpart.
    if CUDA in targets:
        targets.setdefault("libcuda.so", targets[CUDA])
    # A library that has a numbered link is never loaded by its full name.
    linked = {
        posixpath.basename(target)
        for name, target in targets.items()
        if ".so." in name and name != posixpath.basename(target)
    }
    return tuple(
        DriverFile(
            target,
            tuple(
                f"{directory}/{place}"
                for place in filter(None, (name, BACKENDS.get(name)))
                for directory in CONTAINER_LIBRARIES
            ),
            name.replace(version, "current"),
        )
        for name, target in targets.items()
        if name not in linked
    )
