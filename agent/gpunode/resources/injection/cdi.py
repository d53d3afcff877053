"""Our CDI specs. They have the names and files of NVIDIA's plugin, whose pods so keep working."""

import json
import os
from collections.abc import Mapping
from typing import Any

from gpunode.model import DeviceSpec, InjectionSpec
from gpunode.resources.injection.hooks import guarded
from gpunode.resources.injection.staging import file_link
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import Root

DIRECTORY = "/run/cdi"
# The oldest that allows a name to begin with a digit. A runtime rejects any that it does not know.
VERSION = "0.5.0"
BIND = ["nosuid", "nodev", "rbind", "rprivate"]


def write_specs(
    root: Root, kit: InjectionSpec, indexes: Mapping[str, str], only_missing: bool = False
) -> None:
    """`indexes` has each unit's second name, by its ID. Raises OSError."""
    make_public_directory(root.path(DIRECTORY))
    for kind, spec in _specs(root, kit, indexes).items():
        path, text = f"{DIRECTORY}/{kit.cdi_vendor}-{kind}.json", json.dumps(spec)
        if only_missing and root.exists(path):
            continue
        if not spec["devices"]:
            root.path(path).unlink(missing_ok=True)
        elif root.read(path) != text:
            write_atomically(root.path(path), f"{text}\n", durable=False)


def device_names(root: Root, kit: InjectionSpec, indexes: Mapping[str, str]) -> set[str]:
    specs = _specs(root, kit, indexes).values()
    return {f"{spec['kind']}={device['name']}" for spec in specs for device in spec["devices"]}


def _specs(root: Root, kit: InjectionSpec, indexes: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    devices = {f"gpu={hardware_id}": DeviceSpec(nodes) for hardware_id, nodes in kit.nodes.items()}
    devices |= {
        f"gpu={indexes[hardware_id]}": DeviceSpec(nodes) for hardware_id, nodes in kit.nodes.items()
    }
    specs: dict[str, dict[str, Any]] = {"gpu": _empty_spec(kit, "gpu")}
    for name, parts in {**devices, **kit.extras}.items():
        kind, _, device = name.partition("=")
        spec = specs.setdefault(kind, _empty_spec(kit, kind))
        # One device without edits would make the whole file invalid.
        if parts.device_nodes:
            spec["devices"].append({"name": device, "containerEdits": _edits(root, kit, parts)})

    hooks = [guarded(name, command) for name, command in kit.hooks.items()]
    common = {"env": [f"{name}={value}" for name, value in kit.env.items()], "hooks": hooks}
    specs["gpu"]["containerEdits"] = _edits(root, kit, kit.common) | _filled(common)
    return specs


def _empty_spec(spec: InjectionSpec, kind: str) -> dict[str, Any]:
    return {"cdiVersion": VERSION, "kind": f"{spec.cdi_vendor}/{kind}", "devices": []}


def _edits(root: Root, spec: InjectionSpec, parts: DeviceSpec) -> dict[str, Any]:
    mounts = [
        {
            "hostPath": file_link(spec, file),
            "containerPath": path,
            "options": ["noexec" if file.is_socket else "ro", *BIND],
        }
        for file in parts.files
        for path in file.container_paths
    ]
    nodes = [_node(root, path) for path in parts.device_nodes]
    return _filled({"deviceNodes": nodes, "mounts": mounts})


def _node(root: Root, path: str) -> dict[str, Any]:
    """With its number, so that a new one changes the file and the runtime reads it again."""
    status, number = root.path(path).stat(), root.device_number(path) or 0
    place = {"path": path, "type": "c", "major": os.major(number), "minor": os.minor(number)}
    # With no `uid`, the runtime gives the node to the container's user, as it does without a `gid`.
    group = {"gid": status.st_gid} if status.st_gid else {}
    return {**place, **group, "fileMode": status.st_mode & 0o777, "permissions": "rw"}


def _filled(edits: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in edits.items() if value}
