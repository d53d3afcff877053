"""The CDI hooks for NVIDIA's GPUs: the container toolkit's where it is installed, then our own."""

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
# With a forward compatibility libcuda, these fail with CUDA's error 804.
CONSUMER_PRODUCT = re.compile("geforce|titan", re.IGNORECASE)
# NVIDIA supports it on only some of these, and does not publish which.
WORKSTATION_PRODUCT = re.compile(r"(quadro|rtx|\bT\d{3,4}\b)(?!.*server edition)", re.IGNORECASE)
OWN_HOOK = "gpunode-update-ldcache"
START = "import sys; sys.path.append(sys.argv.pop(1)); from hook.main import main; main()"


def hook_commands(
    root: Root, inventory: Inventory, files: Sequence[DriverFile], toolkit_program: str | None
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each hook's name and command line, in the order in which they run."""
    version = inventory.driver.version or ""
    no_compat_gpus = _matching(inventory, CONSUMER_PRODUCT)
    compat_version = version if len(no_compat_gpus) < len(inventory.gpus) else None
    toolkit_hooks = dict(_toolkit_commands(root, toolkit_program, compat_version))
    yield from toolkit_hooks.items()
    # The host's libcuda is the safe choice for these, unless NVIDIA's own hook makes another.
    if "enable-cuda-compat" not in toolkit_hooks:
        no_compat_gpus += _matching(inventory, WORKSTATION_PRODUCT)

    # Ours runs even after the toolkit's, which leaves an older compat libcuda first if a file in
    # the image's ld.so.conf.d names it. It also stands in when that program has been removed.
    paths = (path for file in files for path in file.container_paths)
    settings = {
        "driver_version": version,
        "libraries": [path for path in paths if path.rpartition("/")[0] == MULTIARCH],
        "no_compat_nodes": [node for gpu in no_compat_gpus for node in gpu.device_nodes],
    }
    yield OWN_HOOK, (sys.executable, "-ISB", "-c", START, _own_hook()[0], json.dumps(settings))


def own_hook_files() -> Mapping[str, str]:
    """Returns the source of our hook, by the paths of the copy that the runtime runs."""
    return _own_hook()[1]


@functools.cache
def _own_hook() -> tuple[str, Mapping[str, str]]:
    """Each version has a directory of its own, so that no container meets half of an upgrade."""
    paths = sorted(Path(__file__).with_name("hook").glob("*.py"))
    sources = {path.name: path.read_text() for path in paths}
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()[:12]
    directory = f"{PODS_DIRECTORY}/hooks/{digest}"
    return directory, {f"{directory}/hook/{name}": text for name, text in sources.items()}


def _matching(inventory: Inventory, product: re.Pattern[str]) -> list[Gpu]:
    return [gpu for gpu in inventory.gpus if product.search(gpu.product or "")]


def _toolkit_commands(
    root: Root, chosen: str | None, compat_version: str | None
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields those of the toolkit's hooks that the installed version has."""
    usual = [*TOOLKIT_PROGRAMS, *(f"{OPERATOR_TOOLKIT}/{name}" for name in TOOLKIT_PROGRAMS)]
    found = (programs.find(root, name) for name in ([chosen] if chosen else usual))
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
    for name in _named_in(binary, binary.stat().st_mtime_ns, tuple(hooks)):
        if compat_version or name != "enable-cuda-compat":
            yield name, (*prefix, name, *hooks[name])


@functools.lru_cache(maxsize=1)
def _named_in(program: Path, _changed_at: int, names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names that occur in the program. Reading it cannot hang, as running it could."""
    content = program.read_bytes()
    return tuple(name for name in names if name.encode() in content)
