"""Character device nodes, for drivers that leave their creation to user space."""

import os
from dataclasses import dataclass

from gpunode.util.files import make_public_directory
from gpunode.util.root import Root


@dataclass(frozen=True)
class Access:
    mode: int = 0o666
    uid: int = 0
    gid: int = 0


def character_majors(root: Root) -> dict[str, int]:
    """The major number of each loaded character driver."""
    character_section = (root.read("/proc/devices") or "").partition("Block devices")[0]
    rows = (line.split() for line in character_section.splitlines())
    return {row[1]: int(row[0]) for row in rows if len(row) == 2 and row[0].isdecimal()}


def is_in_place(root: Root, path: str, number: int | None) -> bool:
    """Whether `path` is that device, or any device when its number is not known."""
    actual = root.device_number(path)
    return actual is not None and number in (None, actual)


def create_node(root: Root, path: str, number: int, access: Access) -> None:
    """Put the node in place in one step, over a stale one if there is one."""
    staged = f"{path}.gpunode"
    make_public_directory(root.path(path).parent)
    root.path(staged).unlink(missing_ok=True)
    root.make_device(staged, number)
    try:
        root.path(staged).chmod(access.mode)
        if access.uid or access.gid:
            os.chown(root.path(staged), access.uid, access.gid)
        if root.path(path).is_dir():
            # What a container engine leaves behind when told to mount a node that is missing.
            root.path(path).rmdir()
        root.path(staged).replace(root.path(path))
    finally:
        root.path(staged).unlink(missing_ok=True)


def link_path(number: int) -> str:
    """runc names devices to systemd by this link. Without it, a daemon-reload cuts access."""
    return f"/dev/char/{os.major(number)}:{os.minor(number)}"


def has_link(root: Root, number: int) -> bool:
    return is_in_place(root, link_path(number), number)


def create_link(root: Root, path: str, number: int) -> None:
    link = root.path(link_path(number))
    make_public_directory(link.parent)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(path, "/dev/char"))
