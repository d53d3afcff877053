"""Directories such as sysctl.d, whose files apply in the order of their names."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from gpunode.util.root import Root

# A file hides those of the same name further along.
PREFIXES = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
USUAL_NAME = "90-gpunode.conf"


def files(root: Root, *directories: str) -> list[str]:
    """The .conf files of directories such as `sysctl.d`, the one that wins last."""
    by_name: dict[str, str] = {}
    for directory in (f"{prefix}/{each}" for prefix in PREFIXES for each in directories):
        for name in root.names(directory) or ():
            if name.endswith(".conf") and not name.startswith("."):
                by_name.setdefault(name, f"{directory}/{name}")
    return [by_name[name] for name in sorted(by_name)]


def text_of(root: Root, path: str) -> str:
    return (root.read(root.resolve(path)) or "").removeprefix("\N{BYTE ORDER MARK}")


def is_ours(path: str) -> bool:
    return path.endswith((f"/{USUAL_NAME}", "_gpunode.conf"))


def name_after(others: Iterable[str]) -> str:
    """A name for our file that wins over these, and over as few more as can be."""
    last = max((PurePosixPath(path).name for path in others), default="")
    return USUAL_NAME if last < USUAL_NAME else f"{last.removesuffix('.conf')}_gpunode.conf"
