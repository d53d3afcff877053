"""Finds NVML's shared library on disk."""

import os
import re
from dataclasses import dataclass

from gpunode.util.root import Root

SONAME = "libnvidia-ml.so.1"
LOADER_CACHE = "/etc/ld.so.cache"


@dataclass(frozen=True)
class NvmlLibrary:
    """The library's real path, and the driver version in its file name."""

    path: str
    version: str | None


def find_library(root: Root) -> NvmlLibrary | None:
    """Returns the library that the loader would use, without loading it."""
    multiarch = f"{os.uname().machine}-linux-gnu"
    names = (root.read(LOADER_CACHE) or "").split("\0")
    cached = [name[name.index("/") :] for name in names if name.endswith(f"/{SONAME}")]
    places = [place for place in cached if not re.search(r"/(i386-linux-gnu|lib32)/", place)]
    places += [f"/usr/{directory}/{SONAME}" for directory in (f"lib/{multiarch}", "lib64", "lib")]
    for path in filter(root.exists, map(root.resolve, places)):
        version = re.search(r"\.so\.(\d+\.[\d.]+)$", path)
        return NvmlLibrary(path, version[1] if version else None)
    return None
