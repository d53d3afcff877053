from pathlib import Path

from helpers.tools import need
from lab.support import run


def build_minimal_nvml(directory):
    need("cc")
    library = directory / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("minimal_nvml.c")
    run("cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", library, source)
    return library


def build_stand_in_driver(directory, library, version):
    """Builds libcuda or libnvidia-ml under its versioned name, with the link that is loaded."""
    need("cc")
    directory.mkdir(parents=True, exist_ok=True)
    path, soname = directory / f"{library}.so.{version}", f"{library}.so.1"
    source = Path(__file__).with_name("stand_in_driver.c")
    run("cc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", path, source, "-ldl")
    (directory / soname).symlink_to(path.name)
    return path
