"""Works out what a container would get from an Allocate reply, and checks that all of it exists."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpunode.gpucheck.results import Group, Result, State
from gpunode.gpucheck.scratch_root import ScratchRoot
from gpunode.host import programs
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.resources.injection import cdi
from gpunode.util.root import PODS_DIRECTORY
from gpunode.util.text import counted, listed
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.driver_files import CUDA, MULTIARCH
from gpunode.vendors.nvidia.library import SONAME

# In a hook's arguments, the program follows `sh -c SCRIPT SECONDS`.
HOOK_PROGRAM = 4


@dataclass
class Container:
    """What a runtime would put into one container."""

    # By their paths in the container: each node's device number, and each file of the host.
    nodes: dict[str, int | None] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    hook_paths: list[str] = field(default_factory=list)
    # What the reply names, and a runtime would not find.
    missing: list[str] = field(default_factory=list)

    @property
    def libraries(self) -> Mapping[str, Path]:
        """By name, the files in the container's usual directory for libraries."""
        places = ((*posixpath.split(path), file) for path, file in self.files.items())
        return {name: file for directory, name, file in places if directory == MULTIARCH}


def container_of(root: ScratchRoot, reply: api.ContainerAllocateResponse) -> Container:
    container = Container()
    for mount in reply.mounts:
        _add_file(root, container, mount.container_path, mount.host_path)
    for device in reply.devices:
        # Given a directory, a runtime adds each node in it.
        top = root.path(device.host_path)
        names = [path.relative_to(top) for path in top.rglob("*") if not path.is_dir()]
        for name in names if top.is_dir() else [Path()]:
            path = posixpath.normpath(f"{device.container_path}/{name}")
            container.nodes[path] = root.device_number(str(device.host_path / name))
        if not top.exists():
            container.missing.append(device.host_path)
    for cdi_device in reply.cdi_devices:
        if not (found := list(_cdi_edits(root, cdi_device.name))):
            container.missing.append(f"the CDI device {cdi_device.name}")
        for edits in found:
            _apply(root, container, edits)
    return container


def check_paths(
    root: ScratchRoot, container: Container, minor: int | None, kind: str, subject: str
) -> Iterator[Result]:
    """Yields the results for one reply. `minor` is that of the GPU which was allocated."""

    def result(name: str, wrong: list[str], fine: str) -> Result:
        state = State.FAULT if wrong else State.OK
        return Result(Group.PATHS, f"{kind}: {name}", state, listed(wrong) or fine, subject)

    count = len(container.nodes) + len(container.files) + len(container.hook_paths)
    missing = [f"{path} does not exist" for path in dict.fromkeys(container.missing)]
    yield result("every path exists", missing, counted(count, "path"))

    own = [] if minor is None else [kernel.gpu_node(minor)]
    wrong = [
        f"{path} is not the host's device of that name"
        for path, number in container.nodes.items()
        if number is None or number != root.host.device_number(path)
    ]
    wrong += [f"it lacks {n}" for n in (*kernel.ESSENTIAL_NODES, *own) if n not in container.nodes]
    of_gpus = (path for path in container.nodes if path.removeprefix("/dev/nvidia").isdecimal())
    wrong += [f"{path} is another GPU's" for path in of_gpus if own and path not in own]
    yield result("device nodes", wrong, listed(sorted(container.nodes)))

    needed = [f"{MULTIARCH}/{name}" for name in (CUDA, SONAME)]
    needed += ["/usr/bin/nvidia-smi"] if programs.find(root.host, "nvidia-smi") else []
    lacking = [f"it lacks {path}" for path in needed if path not in container.files]
    yield result("driver files", lacking, listed(map(posixpath.basename, needed)))


def _add_file(root: ScratchRoot, container: Container, path: str, host_path: str) -> None:
    container.files[path] = Path(os.path.realpath(root.path(host_path)))
    # The agent points the link of a file that has gone at an empty one.
    is_gone = container.files[path] == root.path(f"{PODS_DIRECTORY}/empty").resolve()
    if is_gone or not root.exists(host_path):
        container.missing.append(host_path)


def _cdi_edits(root: ScratchRoot, name: str) -> Iterator[dict[str, Any]]:
    """Yields the edits of the spec that has this device, and then the device's own."""
    kind, _, device_name = name.partition("=")
    for path in sorted(root.path(cdi.DIRECTORY).glob("*.json")):
        spec = json.loads(path.read_bytes())
        for device in spec["devices"] if spec["kind"] == kind else ():
            if device["name"] == device_name:
                yield spec.get("containerEdits", {})
                yield device["containerEdits"]


def _apply(root: ScratchRoot, container: Container, edits: Mapping[str, Any]) -> None:
    for node in edits.get("deviceNodes", ()):
        container.nodes[node["path"]] = os.makedev(node["major"], node["minor"])
    for mount in edits.get("mounts", ()):
        _add_file(root, container, mount["containerPath"], mount["hostPath"])
    for hook in edits.get("hooks", ()):
        own = (word for word in hook["args"] if word.startswith(PODS_DIRECTORY))
        for path in (hook["path"], *hook["args"][HOOK_PROGRAM : HOOK_PROGRAM + 1], *own):
            container.hook_paths.append(path)
            is_outside = not path.startswith(PODS_DIRECTORY) and Path(path).exists()
            if not is_outside and not root.exists(path):
                container.missing.append(path)
