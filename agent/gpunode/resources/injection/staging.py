"""Paths of our own that lead to a GPU and its driver, whatever numbers and version they have now.

Kubelet replays a reply for as long as its pod lives, so only these paths may go into one.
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


def unit_directory(spec: InjectionSpec, hardware_id: str) -> str:
    return f"{DEVICES}/{spec.vendor}/{quote(hardware_id, safe='')}"


def shared_directory(spec: InjectionSpec, name: str) -> str:
    return f"{DEVICES}/{spec.vendor}/{SHARED}/{name.removesuffix('=all').replace('=', '-')}"


def file_link(spec: InjectionSpec, file: DriverFile) -> str:
    return f"{PODS_DIRECTORY}/{spec.vendor}/{file.name}"


def stage(root: Root, spec: InjectionSpec) -> None:
    """Changes only what differs. Raises OSError."""
    # First, since a GPU that is gone may have left its number to another.
    devices = {
        unit_directory(spec, hardware_id): nodes for hardware_id, nodes in spec.nodes.items()
    }
    for name in root.names(f"{DEVICES}/{spec.vendor}") or ():
        if name != SHARED and f"{DEVICES}/{spec.vendor}/{name}" not in devices:
            shutil.rmtree(root.path(f"{DEVICES}/{spec.vendor}/{name}"))
    shared = {COMMON: spec.common, **spec.extras}
    directories = {shared_directory(spec, name): each.device_nodes for name, each in shared.items()}
    for directory, nodes in (devices | directories).items():
        _mirror_nodes(root, directory, nodes)
    _link_files(root, spec, [file for parts in shared.values() for file in parts.files])
    for path, text in spec.hook_files.items():
        if not root.exists(path):
            make_public_directory(root.path(path).parent)
            write_atomically(root.path(path), text, durable=False)


def staged_nodes(
    root: Root, spec: InjectionSpec, hardware_ids: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """Returns the nodes that these units had last, unless one is gone or is now another unit's."""
    taken = {node for nodes in spec.nodes.values() for node in nodes}
    found = {}
    for hardware_id in hardware_ids:
        directory = unit_directory(spec, hardware_id)
        nodes = tuple("/dev" + path.removeprefix(directory) for path in _files_in(root, directory))
        are_present = all(root.device_number(node) is not None for node in nodes)
        if nodes and are_present and taken.isdisjoint(nodes):
            found[hardware_id] = nodes
    return found


def _files_in(root: Root, directory: str) -> list[str]:
    top = root.path(directory)
    return sorted(
        f"{directory}{place.removeprefix(str(top))}/{name}"
        for place, _, names in os.walk(top)
        for name in names
    )


def _mirror_nodes(root: Root, directory: str, nodes: Collection[str]) -> None:
    """The directory holds the nodes under the names that they have below /dev, and no others."""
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
    """A hard link needs no privilege, and runtimes pass over symbolic ones."""
    try:
        os.link(root.path(node).resolve(), root.path(path))
    except OSError:
        status = root.path(node).stat()
        root.make_device(path, status.st_rdev)
        os.chown(root.path(path), status.st_uid, status.st_gid)
        root.path(path).chmod(stat.S_IMODE(status.st_mode))


def _link_files(root: Root, spec: InjectionSpec, files: Collection[DriverFile]) -> None:
    directory = root.path(f"{PODS_DIRECTORY}/{spec.vendor}")
    make_public_directory(directory)
    # A link to nothing would keep a replayed container from starting.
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
    """Links a daemon's socket, and returns False if it is on another file system.

    A daemon deletes its socket when it stops. A symbolic link would then lead nowhere, and keep
    every GPU container from starting.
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
        link.rmdir()  # What a runtime leaves behind when told to mount a path that is missing.
    staged.replace(link)
