"""Reads drop-in directories such as sysctl.d, whose files apply in the order of their names."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from gpunode.util.root import Root

# A file hides any file of the same name under a later prefix.
PREFIXES = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
DEFAULT_NAME = "90-gpunode.conf"


def files(root: Root, *directories: str) -> list[str]:
    """Returns the .conf files of directories such as `sysctl.d`. A later file takes precedence."""
    by_name: dict[str, str] = {}
    for directory in (f"{prefix}/{relative}" for prefix in PREFIXES for relative in directories):
        for name in root.names(directory) or ():
            if name.endswith(".conf") and not name.startswith("."):
                by_name.setdefault(name, f"{directory}/{name}")
    return [by_name[name] for name in sorted(by_name)]


def text_of(root: Root, path: str) -> str:
    """Returns a file's text, following symlinks. It is empty if the file cannot be read."""
    return (root.read(root.resolve(path)) or "").removeprefix("\N{BYTE ORDER MARK}")


def is_ours(path: str) -> bool:
    """Whether the file has a name that `name_after` gives."""
    return path.endswith((f"/{DEFAULT_NAME}", "_gpunode.conf"))


def name_after(others: Iterable[str]) -> str:
    """Returns a name for our file that sorts after these files, and after few others."""
    last = max((PurePosixPath(path).name for path in others), default="")
    return DEFAULT_NAME if last < DEFAULT_NAME else f"{last.removesuffix('.conf')}_gpunode.conf"
