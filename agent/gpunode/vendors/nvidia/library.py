"""NVML's file on disk."""

import os
import re
from dataclasses import dataclass

from gpunode.util.root import Root

SONAME = "libnvidia-ml.so.1"
LOADER_CACHE = "/etc/ld.so.cache"


@dataclass(frozen=True)
class Library:
    path: str
    version: str | None


def find_library(root: Root) -> Library | None:
    """The file that the loader would take, found without loading it."""
    own_directory = f"{os.uname().machine}-linux-gnu"
    names = (root.read(LOADER_CACHE) or "").split("\0")
    cached = [name[name.index("/") :] for name in names if name.endswith(f"/{SONAME}")]
    places = [place for place in cached if not re.search(r"/(i386-linux-gnu|lib32)/", place)]
    places += [f"/usr/{each}/{SONAME}" for each in (f"lib/{own_directory}", "lib64", "lib")]
    for path in filter(root.exists, map(root.resolve, places)):
        version = re.search(r"\.so\.(\d+\.[\d.]+)$", path)
        return Library(path, version[1] if version else None)
    return None
