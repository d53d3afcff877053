from pathlib import Path

from helpers.tools import need
from lab.support import run


def build_minimal_nvml(directory):
    need("cc")
    library = directory / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("minimal_nvml.c")
    run("cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", library, source)
    return library
