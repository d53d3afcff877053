"""Keeps stable paths to each GPU's device nodes and to the driver's files.

Kubelet reuses a checkpointed Allocate response for as long as its pod lives, while GPU numbers and
driver versions can change. So a response may contain only these paths.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

from gpunode.model import DriverFile, InjectionSpec
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import PODS_DIRECTORY, Root

DEVICES = "/dev/gpunode"
COMMON = "common"
SHARED = "shared"


def device_directory(spec: InjectionSpec, hardware_id: str) -> str:
    """Returns the directory that has a copy of each of one device's own nodes."""
    return f"{DEVICES}/{spec.vendor}/{quote(hardware_id, safe='')}"


def shared_directory(spec: InjectionSpec, name: str) -> str:
    """Returns the directory for the common device nodes, or for those of the extra `name`."""
    return f"{DEVICES}/{spec.vendor}/{SHARED}/{name.removesuffix('=all').replace('=', '-')}"


def file_link(spec: InjectionSpec, file: DriverFile) -> str:
    """Returns the stable path of a driver file, which is a link to its current version."""
    return f"{PODS_DIRECTORY}/{spec.vendor}/{file.name}"


def stage(root: Root, spec: InjectionSpec) -> None:
    """Brings the stable paths up to date, changing only what differs. Raises OSError."""
    # Remove the directories of absent devices first, since another GPU may have their numbers now.
    devices = {
        device_directory(spec, hardware_id): nodes for hardware_id, nodes in spec.nodes.items()
    }
    for name in root.names(f"{DEVICES}/{spec.vendor}") or ():
        if name != SHARED and f"{DEVICES}/{spec.vendor}/{name}" not in devices:
            shutil.rmtree(root.path(f"{DEVICES}/{spec.vendor}/{name}"))
    shared = {COMMON: spec.common, **spec.extras}
    directories = {
        shared_directory(spec, name): device_spec.device_nodes
        for name, device_spec in shared.items()
    }
    for directory, nodes in (devices | directories).items():
        _mirror_nodes(root, directory, nodes)
    _link_files(root, spec, [file for device_spec in shared.values() for file in device_spec.files])
    for path, text in spec.hook_files.items():
        if not root.exists(path):
            make_public_directory(root.path(path).parent)
            write_atomically(root.path(path), text, durable=False)


def staged_nodes(
    root: Root, spec: InjectionSpec, hardware_ids: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """Returns the nodes that these devices had last, by hardware ID.

    A device is left out if one of its nodes is gone, or belongs to another device now.
    """
    taken = {node for nodes in spec.nodes.values() for node in nodes}
    found = {}
    for hardware_id in hardware_ids:
        directory = device_directory(spec, hardware_id)
        nodes = tuple("/dev" + path.removeprefix(directory) for path in _files_in(root, directory))
        are_present = all(root.device_number(node) is not None for node in nodes)
        if nodes and are_present and taken.isdisjoint(nodes):
            found[hardware_id] = nodes
    return found


def _files_in(root: Root, directory: str) -> list[str]:
    top = root.path(directory)
    return sorted(
        f"{directory}{parent.removeprefix(str(top))}/{name}"
        for parent, _, names in os.walk(top)
        for name in names
    )


def _mirror_nodes(root: Root, directory: str, nodes: Collection[str]) -> None:
    """Makes the directory contain exactly these nodes, under the names that they have in /dev."""
    make_public_directory(root.path(directory))
    wanted = {directory + node.removeprefix("/dev"): node for node in nodes}
    for path in _files_in(root, directory):
        if path not in wanted or root.device_number(path) != root.device_number(wanted[path]):
            root.path(path).unlink()
    for path, node in wanted.items():
        if not root.exists(path):
            make_public_directory(root.path(path).parent)
            _copy_node(root, node, path)


def _copy_node(root: Root, node: str, path: str) -> None:
    """Copies a device node, as a hard link if possible.

    A hard link needs no privilege. A symlink would not do, since runtimes skip symlinks.
    """
    try:
        os.link(root.path(node).resolve(), root.path(path))
    except OSError:
        status = root.path(node).stat()
        root.make_device(path, status.st_rdev)
        os.chown(root.path(path), status.st_uid, status.st_gid)
        root.path(path).chmod(stat.S_IMODE(status.st_mode))


def _link_files(root: Root, spec: InjectionSpec, files: Collection[DriverFile]) -> None:
    """Points each driver file's stable path at the file's current version."""
    directory = root.path(f"{PODS_DIRECTORY}/{spec.vendor}")
    make_public_directory(directory)
    # A dangling symlink would prevent a container with a checkpointed response from starting, so
    # the link to a file that is gone is pointed at an empty file.
    (empty := directory.with_name("empty")).touch(0o644)
    targets = {path.name: empty for path in directory.iterdir() if not path.exists()}
    targets |= {file.name: root.path(file.host_path) for file in files}
    sockets = {file.name for file in files if file.is_socket}
    for name, target in targets.items():
        link, staged = directory / name, directory.with_name("next")
        if name in sockets and _hard_link_socket(target, link, staged):
            continue
        if not (link.is_symlink() and link.readlink() == target):
            staged.unlink(missing_ok=True)
            staged.symlink_to(target)
            _replace(link, staged)


def _hard_link_socket(socket: Path, link: Path, staged: Path) -> bool:
    """Hard-links a daemon's socket, and returns False if it is on another file system.

    A daemon deletes its socket when it stops. A symlink would then dangle, and prevent every GPU
    container from starting.
    """
    try:
        if not (os.path.lexists(link) and os.path.samestat(link.lstat(), socket.lstat())):
            staged.unlink(missing_ok=True)
            os.link(socket, staged, follow_symlinks=False)
            # The daemon's user owns the directory, and could have put any link there meanwhile.
            if not stat.S_ISSOCK(staged.lstat().st_mode):
                raise FileNotFoundError(socket)
            _replace(link, staged)
    except FileNotFoundError:
        staged.unlink(missing_ok=True)
        staged.symlink_to(staged.with_name("empty"))
        _replace(link, staged)
    except OSError:
        return False
    return True


def _replace(link: Path, staged: Path) -> None:
    with contextlib.suppress(OSError):
        link.rmdir()  # A runtime creates a directory when it is told to mount a missing path.
    staged.replace(link)
