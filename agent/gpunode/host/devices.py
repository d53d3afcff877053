"""Creates character device nodes, for drivers that leave that to user space."""

import os
from dataclasses import dataclass

from gpunode.util.files import make_public_directory
from gpunode.util.root import Root


@dataclass(frozen=True)
class Access:
    """The mode and owner of a device node."""

    mode: int = 0o666
    uid: int = 0
    gid: int = 0


def character_majors(root: Root) -> dict[str, int]:
    """Returns the major number of each loaded character driver, by the driver's name."""
    character_section = (root.read("/proc/devices") or "").partition("Block devices")[0]
    rows = (line.split() for line in character_section.splitlines())
    return {row[1]: int(row[0]) for row in rows if len(row) == 2 and row[0].isdecimal()}


def is_in_place(root: Root, path: str, number: int | None) -> bool:
    """Whether `path` is a device node with this number, or with any number if that is None."""
    actual = root.device_number(path)
    return actual is not None and number in (None, actual)


def create_node(root: Root, path: str, number: int, access: Access) -> None:
    """Creates a device node atomically, replacing whatever is at its path."""
    staged = f"{path}.gpunode"
    make_public_directory(root.path(path).parent)
    root.path(staged).unlink(missing_ok=True)
    root.make_device(staged, number)
    try:
        root.path(staged).chmod(access.mode)
        if access.uid or access.gid:
            os.chown(root.path(staged), access.uid, access.gid)
        if root.path(path).is_dir():
            # A container engine creates a directory when told to mount a node that is missing.
            root.path(path).rmdir()
        root.path(staged).replace(root.path(path))
    finally:
        root.path(staged).unlink(missing_ok=True)


def symlink_path(number: int) -> str:
    """Returns the path of a device's symlink in /dev/char.

    runc names devices to systemd by this symlink. Without it, a container loses access to the
    device at the next daemon-reload.
    """
    return f"/dev/char/{os.major(number)}:{os.minor(number)}"


def has_symlink(root: Root, number: int) -> bool:
    return is_in_place(root, symlink_path(number), number)


def create_symlink(root: Root, path: str, number: int) -> None:
    """Creates the symlink in /dev/char for the device node at `path`."""
    link = root.path(symlink_path(number))
    make_public_directory(link.parent)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(path, "/dev/char"))
