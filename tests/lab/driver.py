"""Debian's real NVIDIA programs and libraries, and a glibc image in which to load them."""

import io
import re
import tarfile
from pathlib import Path

from lab.debian import unpacked
from lab.image import image_archive

PACKAGES = ("libcuda1", "libnvidia-ml1", "nvidia-smi", "nvidia-cuda-mps")
GLIBC_IMAGE = "lab.invalid/glibc:1"
IMAGE_ENVIRONMENT = ["LD_LIBRARY_PATH=/opt/the-images-own", "NVIDIA_VISIBLE_DEVICES=all"]
# What NVIDIA's files are linked against.
GLIBC = ("libc.so.6", "libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0")


def package(name):
    return unpacked(name, "trixie", "non-free")


def driver_version():
    [library] = package("libcuda1").rglob("libcuda.so.*.*")
    return re.sub(r".*\.so\.", "", library.name)


def driver_files():
    """By their path on a host."""
    return {
        f"/{path.relative_to(tree)}": path
        for tree in map(package, PACKAGES)
        for path in tree.rglob("*")
        if not path.is_dir() and "share" not in path.relative_to(tree).parts
    }


def packed(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, path in files.items():
            archive.add(path, name[1:])
    return buffer.getvalue()


def glibc_image():
    """This machine's glibc and `cat`, with busybox. It has no loader cache and no driver."""
    paths = ["/lib64/ld-linux-x86-64.so.2", "/bin/cat", "/bin/busybox"]
    paths += [f"/lib/x86_64-linux-gnu/{name}" for name in GLIBC]
    files = {path[1:]: Path(path).read_bytes() for path in paths}
    return image_archive(GLIBC_IMAGE, files, IMAGE_ENVIRONMENT)
