"""Compiles stand-ins for NVIDIA's shared libraries, for tests that use the real dynamic loader."""

from pathlib import Path

from helpers.tools import need
from lab.support import run


def build_minimal_nvml(directory):
    """Builds a libnvidia-ml.so.1 that has two GPUs and almost no functions."""
    need("cc")
    library = directory / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("minimal_nvml.c")
    run("cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", library, source)
    return library


def build_stand_in_driver(directory, library, version):
    """Builds libcuda or libnvidia-ml under its versioned name, with its `.so.1` symlink."""
    need("cc")
    directory.mkdir(parents=True, exist_ok=True)
    path, soname = directory / f"{library}.so.{version}", f"{library}.so.1"
    source = Path(__file__).with_name("stand_in_driver.c")
    run("cc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", path, source, "-ldl")
    (directory / soname).symlink_to(path.name)
    return path
