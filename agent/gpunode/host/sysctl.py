"""Numeric kernel settings: what they are now, and what the host's files would make them."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from gpunode.host import dropins
from gpunode.util.root import Root

INOTIFY_INSTANCES = "fs.inotify.max_user_instances"
INOTIFY_WATCHES = "fs.inotify.max_user_watches"
SYSTEM_FILES = "fs.file-max"
PROCESS_FILES = "fs.nr_open"
# `sysctl --system` reads it last. At boot it counts only through a link in sysctl.d.
LEGACY_FILE = "/etc/sysctl.conf"
ASSIGNMENT = re.compile(r"^[ \t]*-?([\w./*?-]+)[ \t]*=[ \t]*([0-9]{1,20})\b", re.M)


@dataclass(frozen=True)
class Setting:
    file: str
    value: int


def live(root: Root, key: str) -> int | None:
    text = root.read(_proc_path(key)) or ""
    return int(text) if text.isdecimal() else None


def set_live(root: Root, key: str, value: int) -> None:
    root.path(_proc_path(key)).write_text(f"{value}\n")


def at_boot(root: Root, key: str) -> list[Setting]:
    """Each file's say, the one that wins last."""
    return [each for file in dropins.files(root, "sysctl.d") for each in in_file(root, file, key)]


def in_file(root: Root, file: str, key: str) -> list[Setting]:
    return [
        Setting(file, int(value))
        for pattern, value in ASSIGNMENT.findall(dropins.text_of(root, file))
        if fnmatchcase(key, pattern.replace("/", ".").lstrip("."))
    ][-1:]


def _proc_path(key: str) -> str:
    return f"/proc/sys/{key.replace('.', '/')}"
