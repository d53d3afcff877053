"""Reads and sets numeric sysctls, and reads the values that the host's files set at boot."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from gpunode.host import dropins
from gpunode.util.root import Root

INOTIFY_INSTANCES = "fs.inotify.max_user_instances"
INOTIFY_WATCHES = "fs.inotify.max_user_watches"
SYSTEM_FILES = "fs.file-max"
PROCESS_FILES = "fs.nr_open"
# `sysctl --system` reads this file last. At boot it applies only through a symlink in sysctl.d.
LEGACY_FILE = "/etc/sysctl.conf"
ASSIGNMENT = re.compile(r"^[ \t]*-?([\w./*?-]+)[ \t]*=[ \t]*([0-9]{1,20})\b", re.M)


@dataclass(frozen=True)
class Setting:
    """The value that one file gives a sysctl."""

    file: str
    value: int


def live(root: Root, key: str) -> int | None:
    """Returns the running kernel's value, or None if it cannot be read."""
    text = root.read(_proc_path(key)) or ""
    return int(text) if text.isdecimal() else None


def set_live(root: Root, key: str, value: int) -> None:
    root.path(_proc_path(key)).write_text(f"{value}\n")


def at_boot(root: Root, key: str) -> list[Setting]:
    """Returns the value from each file that sets this key. The last one takes effect."""
    return [
        setting for file in dropins.files(root, "sysctl.d") for setting in in_file(root, file, key)
    ]


def in_file(root: Root, file: str, key: str) -> list[Setting]:
    """Returns the last value that this file gives the key, as a list of at most one."""
    return [
        Setting(file, int(value))
        for pattern, value in ASSIGNMENT.findall(dropins.text_of(root, file))
        if fnmatchcase(key, pattern.replace("/", ".").lstrip("."))
    ][-1:]


def _proc_path(key: str) -> str:
    return f"/proc/sys/{key.replace('.', '/')}"
