"""Finds the driver's libraries, programs and sockets, and the paths at which to mount them."""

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
# For a library that is not in the ld cache, glibc's loader searches the first of these on Debian,
# and the second on other distributions.
CONTAINER_LIBRARIES = (MULTIARCH, "/usr/lib64")
HOST_LIBRARIES = (f"{MULTIARCH}/nvidia/current", MULTIARCH, "/usr/lib64", "/usr/lib")
CUDA = "libcuda.so.1"
LIBRARY_NAME = re.compile(r"lib(cuda|nv|\w+_nvidia).*\.so(\.|$)")
# The libraries whose names do not carry the driver's version.
UNVERSIONED = re.compile(r"/libnvidia-(nvvm70|egl-[a-z0-9]+)\.so\.")
# Other libraries load these by a path relative to their own directory, bypassing the ld cache.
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
# The EGL platforms for GBM, Wayland and X11 each have a file in this directory.
EGL_PLATFORMS = "/usr/share/egl/egl_external_platform.d"


def driver_files(root: Root, version: str) -> tuple[DriverFile, ...]:
    """Returns every file of this driver version that a container needs."""
    modified_at = _modification_times(root, LOADER_CACHE, f"{MULTIARCH}/vdpau", *HOST_LIBRARIES)
    files = list(_libraries(root, version, modified_at))
    for name in PROGRAMS:
        # Debian installs it here, and adds no symlink in /usr/bin until an alternative is chosen.
        debian_path = f"/usr/lib/nvidia/current/{name}"
        if path := programs.find(root, name) or programs.find(root, debian_path):
            files.append(DriverFile(path, (f"/usr/bin/{name}",), name))
    files += existing(root, *DATA)
    platforms = (name for name in root.names(EGL_PLATFORMS) or () if "nvidia" in name)
    files += existing(root, *(f"{EGL_PLATFORMS}/{name}" for name in platforms))
    sockets = existing(root, *(path for path in SOCKETS if _is_socket(root, path)))
    return (*files, *(replace(socket, is_socket=True) for socket in sockets))


def libraries_in(directory: str, files: Iterable[DriverFile]) -> tuple[DriverFile, ...]:
    """Returns the libraries among these files, each to be mounted only in this directory."""
    places = ((file, *posixpath.split(file.container_paths[0])) for file in files)
    return tuple(
        replace(file, container_paths=(f"{directory}/{name}",))
        for file, default_directory, name in places
        if default_directory == MULTIARCH
    )


def _is_socket(root: Root, path: str) -> bool:
    """Returns whether the path is itself a socket.

    A symlink does not count, since the daemon's user could point one at any file on the host.
    """
    try:
        return stat.S_ISSOCK(root.path(path).lstat().st_mode)
    except OSError:
        return False


def existing(root: Root, *paths: str) -> Iterator[DriverFile]:
    """Yields those of the files that exist, each to be mounted at its own path."""
    for path in filter(root.exists, paths):
        yield DriverFile(path, (path,), path[1:].replace("/", "_"))


def _modification_times(root: Root, *paths: str) -> tuple[int, ...]:
    return tuple(root.path(path).stat().st_mtime_ns for path in paths if root.exists(path))


@functools.lru_cache(maxsize=1)
def _libraries(root: Root, version: str, _fingerprint: object) -> tuple[DriverFile, ...]:
    """Returns the driver's libraries, each under every name by which programs load it.

    Nothing creates symlinks for them in the container. `_fingerprint` only invalidates the cache.
    """
    nvml = find_library(root)
    directories = [*HOST_LIBRARIES, *([posixpath.dirname(nvml.path)] if nvml else [])]
    targets: dict[str, str] = {}
    for directory in (*directories, *(f"{directory}/vdpau" for directory in directories)):
        for name in filter(LIBRARY_NAME.match, root.names(directory) or ()):
            target = root.resolve(f"{directory}/{name}")
            is_current = target.endswith(f".so.{version}") or UNVERSIONED.search(target)
            if is_current and root.exists(target):
                targets.setdefault(name, target)
    # Linking with -lcuda needs this name, which some packages leave to their -dev counterpart.
    if CUDA in targets:
        targets.setdefault("libcuda.so", targets[CUDA])
    # A library that has a symlink such as libcuda.so.1 is never loaded by its full version.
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
