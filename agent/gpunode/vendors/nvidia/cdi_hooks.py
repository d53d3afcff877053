"""Chooses the CDI hooks: those of NVIDIA's container toolkit if installed, then gpunode's own."""

import functools
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpunode.host import programs
from gpunode.model import DriverFile, Gpu, Inventory
from gpunode.util.root import PODS_DIRECTORY, Root
from gpunode.vendors.nvidia.driver_files import MULTIARCH
from gpunode.vendors.nvidia.runtime import OPERATOR_TOOLKIT

TOOLKIT_PROGRAMS = ("nvidia-cdi-hook", "nvidia-ctk")
# With a forward compatibility libcuda, these products fail with CUDA error 804.
CONSUMER_PRODUCT = re.compile("geforce|titan", re.IGNORECASE)
# NVIDIA supports forward compatibility on only some of these, and does not publish which.
WORKSTATION_PRODUCT = re.compile(r"(quadro|rtx|\bT\d{3,4}\b)(?!.*server edition)", re.IGNORECASE)
OWN_HOOK = "gpunode-update-ldcache"
HOOK_LAUNCHER = "import sys; sys.path.append(sys.argv.pop(1)); from hook.main import main; main()"


def hook_commands(
    root: Root, inventory: Inventory, files: Sequence[DriverFile], toolkit_program: str | None
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each hook's name and command line, in the order in which they run."""
    version = inventory.driver.version or ""
    no_compat_gpus = _gpus_matching(inventory, CONSUMER_PRODUCT)
    compat_version = version if len(no_compat_gpus) < len(inventory.gpus) else None
    toolkit_hooks = dict(_toolkit_commands(root, toolkit_program, compat_version))
    yield from toolkit_hooks.items()
    # The host's libcuda is the safe choice for workstation cards, unless NVIDIA's hook is there to
    # decide.
    if "enable-cuda-compat" not in toolkit_hooks:
        no_compat_gpus += _gpus_matching(inventory, WORKSTATION_PRODUCT)

    # gpunode's hook runs even after the toolkit's, which leaves an older compat libcuda first if
    # the image's ld.so.conf.d names it. It also does the work if the toolkit has been removed.
    paths = (path for file in files for path in file.container_paths)
    settings = {
        "driver_version": version,
        "libraries": [path for path in paths if path.rpartition("/")[0] == MULTIARCH],
        "no_compat_nodes": [node for gpu in no_compat_gpus for node in gpu.device_nodes],
    }
    yield (
        OWN_HOOK,
        (sys.executable, "-ISB", "-c", HOOK_LAUNCHER, _own_hook()[0], json.dumps(settings)),
    )


def own_hook_files() -> Mapping[str, str]:
    """Returns the source files of gpunode's hook, by the paths at which the runtime runs them."""
    return _own_hook()[1]


@functools.cache
def _own_hook() -> tuple[str, Mapping[str, str]]:
    """Returns the directory for a copy of the `hook` package, and the files of that copy.

    Each version has its own directory, so that no container starts with a half-upgraded hook.
    """
    paths = sorted(Path(__file__).with_name("hook").glob("*.py"))
    sources = {path.name: path.read_text() for path in paths}
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()[:12]
    directory = f"{PODS_DIRECTORY}/hooks/{digest}"
    return directory, {f"{directory}/hook/{name}": text for name, text in sources.items()}


def _gpus_matching(inventory: Inventory, product: re.Pattern[str]) -> list[Gpu]:
    return [gpu for gpu in inventory.gpus if product.search(gpu.product or "")]


def _toolkit_commands(
    root: Root, configured: str | None, compat_version: str | None
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields those of the toolkit's hooks that the installed version has."""
    defaults = [*TOOLKIT_PROGRAMS, *(f"{OPERATOR_TOOLKIT}/{name}" for name in TOOLKIT_PROGRAMS)]
    found = (programs.find(root, name) for name in ([configured] if configured else defaults))
    if not (program := next(filter(None, found), None)):
        return
    hooks = {
        "enable-cuda-compat": (f"--host-driver-version={compat_version}",),
        "update-ldcache": ("--folder", MULTIARCH),
        "disable-device-node-modification": (),
    }
    # gpu-operator installs a shell script under the program's name, and the program beside it.
    binary = root.path(programs.find(root, f"{program}.real") or program)
    prefix = (program, "hook") if program.endswith("/nvidia-ctk") else (program,)
    for name in _hooks_named_in(binary, binary.stat().st_mtime_ns, tuple(hooks)):
        if compat_version or name != "enable-cuda-compat":
            yield name, (*prefix, name, *hooks[name])


@functools.lru_cache(maxsize=1)
def _hooks_named_in(program: Path, _modified_at: int, names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the hook names that occur in the program's file.

    The file is searched because running the program could hang. `_modified_at` only invalidates the
    cache.
    """
    content = program.read_bytes()
    return tuple(name for name in names if name.encode() in content)
