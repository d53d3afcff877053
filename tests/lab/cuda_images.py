"""Small images that look for libcuda as the popular CUDA images do.

They hold Debian's glibc, ldconfig and Python, Triton's source and NVIDIA's real libraries.
"""

import functools
import hashlib
import io
import json
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from lab.binaries import conda_binaries
from lab.debian import unpacked
from lab.image import tar
from lab.support import CACHE, PROJECT, cached, run

PACKAGES = (
    *("libc6", "libc-bin", "busybox-static", "zlib1g", "libexpat1", "libffi8"),
    *("python3.11-minimal", "libpython3.11-minimal", "libpython3.11-stdlib"),
)
UNUSED = shutil.ignore_patterns("share", "gconv", "locale", "test", "pydoc_data")
PROBES = Path(__file__).with_name("probes")
# The CUDA versions of the compat libraries, and of the host's driver in lab.driver.
OLDER, HOST, NEWER = "12.2", "12.4", "12.9"
NVIDIA_PATH = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
CUDA_PATH = "/usr/local/cuda/lib64"
# By name: LD_LIBRARY_PATH, the version in the compat directory, and what puts that in the cache.
RECIPES = {
    "python": (None, None, None),
    "cuda": (NVIDIA_PATH, OLDER, None),
    "vllm": (NVIDIA_PATH, OLDER, "argument"),
    "vllm-0.10": (CUDA_PATH, OLDER, "argument"),
    "vllm-conf": (NVIDIA_PATH, OLDER, "ld.so.conf.d"),
    "newer": (NVIDIA_PATH, NEWER, None),
    "newer-cached": (NVIDIA_PATH, NEWER, "argument"),
}
LIBCUDA = "/usr/bin/python3.11 /opt/probes/libcuda.py"
TRITON = "/usr/bin/python3.11 /opt/probes/triton_dirs.py"
DRIVER_CHECK = "/bin/busybox sh /opt/probes/driver_check.sh"


def image_name(kind):
    return f"lab.invalid/{kind}:1"


def compat_libcuda(version):
    """NVIDIA's real libcuda for this CUDA version."""
    if version == NEWER:
        return next(conda_binaries("cuda-compat").parent.glob("cuda-compat/libcuda.so.*.*"))
    return next(unpacked("libcuda1", "bookworm", "non-free").rglob("libcuda.so.*.*"))


def archive(kinds):
    """One docker-archive of these images, which share their layers. Building it needs root."""
    return layered({image_name(kind): _recipe(kind) for kind in kinds})


def layered(images):
    """A docker-archive. Each image is given as its layers and its environment."""
    files, manifest = {}, []
    for name, (layers, environment) in images.items():
        digests = [hashlib.sha256(layer).hexdigest() for layer in layers]
        files |= dict(zip(digests, layers, strict=True))
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Cmd": ["/bin/busybox", "sleep", "2147483647"], "Env": environment},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]},
        }
        files[f"{len(manifest)}.json"] = json.dumps(config).encode()
        manifest.append({"Config": f"{len(manifest)}.json", "RepoTags": [name], "Layers": digests})
    return tar(files | {"manifest.json": json.dumps(manifest).encode()})


def layer_of(tree, *paths):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as layer:
        for path in paths or sorted(entry.name for entry in tree.iterdir()):
            layer.add(tree / path, path)
    return buffer.getvalue()


def write_base(tree):
    """Fills a directory with what all of the images have, but for the ld cache."""
    for package in PACKAGES:
        files = unpacked(package, "bookworm")
        shutil.copytree(files, tree, symlinks=True, ignore=UNUSED, dirs_exist_ok=True)
    shutil.copytree(PROBES, tree / "opt/probes")
    shutil.copytree(_triton_source(), tree / "opt/triton")


def write_compat(tree, version):
    """Adds a compat directory behind the two links that NVIDIA's packages make."""
    directory, library = tree / f"usr/local/cuda-{version}/compat", compat_libcuda(version)
    directory.mkdir(parents=True)
    shutil.copy(library, directory)
    (directory / "libcuda.so.1").symlink_to(library.name)
    (directory / "libcuda.so").symlink_to("libcuda.so.1")
    (tree / "etc/alternatives").mkdir(parents=True)
    (tree / "etc/alternatives/cuda").symlink_to(f"/usr/local/cuda-{version}")
    (tree / "usr/local/cuda").symlink_to("/etc/alternatives/cuda")


def base_file(path):
    return next(file for name in PACKAGES for file in unpacked(name, "bookworm").glob(path))


def ldconfig(tree, *arguments):
    return run(base_file("sbin/ldconfig"), "-r", tree, *arguments).stdout


@functools.cache
def _layer(write, *arguments):
    with tempfile.TemporaryDirectory() as tree:
        write(Path(tree), *arguments)
        return layer_of(Path(tree))


def _recipe(kind):
    library_path, version, cached_by = RECIPES[kind]
    layers = [_layer(write_base), *([_layer(write_compat, version)] if version else [])]
    with tempfile.TemporaryDirectory() as scratch:
        tree, compat = Path(scratch), f"/usr/local/cuda-{version}/compat"
        write_base(tree)
        if version:
            write_compat(tree, version)
        if cached_by == "ld.so.conf.d":
            (tree / "etc/ld.so.conf.d/00-cuda-compat.conf").write_text(f"{compat}\n")
        ldconfig(tree, *([compat] if cached_by == "argument" else []))
        layers.append(layer_of(tree, "etc"))
    return layers, [f"LD_LIBRARY_PATH={library_path}"] if library_path else []


def _triton_source():
    lock = PROJECT / "requirements/triton.txt"

    def fetch(directory):
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            run(
                *(sys.executable, "-m", "pip", "download", "--no-deps", "--requirement", lock),
                *("--only-binary", ":all:", "--platform", "manylinux_2_28_x86_64"),
                *("--python-version", "3.11", "--dest", scratch),
                timeout=600,
            )
            directory.mkdir()
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                for name in ("triton/knobs.py", "triton/backends/nvidia/driver.py"):
                    (directory / Path(name).name).write_bytes(wheel.read(name))

    return cached(f"triton-{hashlib.sha256(lock.read_bytes()).hexdigest()[:12]}", fetch)
