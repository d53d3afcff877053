"""Writes gpunode's CDI specs.

They use the same file names and device names as the vendor's own plugin, so that pods which that
plugin admitted keep working after a migration.
"""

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
# The oldest CDI version that allows a device name to begin with a digit. A runtime rejects a spec
# whose version it does not know.
VERSION = "0.5.0"
BIND = ["nosuid", "nodev", "rbind", "rprivate"]


def write_specs(
    root: Root, spec: InjectionSpec, indexes: Mapping[str, str], only_missing: bool = False
) -> None:
    """Writes each spec that has changed, and deletes any that has no devices. Raises OSError.

    `indexes` has each device's index by its hardware ID, since a spec names a device by both.
    `only_missing` leaves existing files alone, for when they belong to another plugin.
    """
    make_public_directory(root.path(DIRECTORY))
    for kind, document in _specs(root, spec, indexes).items():
        path, text = f"{DIRECTORY}/{spec.cdi_vendor}-{kind}.json", json.dumps(document)
        if only_missing and root.exists(path):
            continue
        if not document["devices"]:
            root.path(path).unlink(missing_ok=True)
        elif root.read(path) != text:
            write_atomically(root.path(path), f"{text}\n", durable=False)


def device_names(root: Root, spec: InjectionSpec, indexes: Mapping[str, str]) -> set[str]:
    """Returns the fully qualified name of every device in the specs."""
    return {
        f"{document['kind']}={device['name']}"
        for document in _specs(root, spec, indexes).values()
        for device in document["devices"]
    }


def _specs(
    root: Root, spec: InjectionSpec, indexes: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Returns the JSON document of each CDI spec, by the part of its kind after the slash."""
    by_id = {hardware_id: DeviceSpec(nodes) for hardware_id, nodes in spec.nodes.items()}
    by_index = {indexes[hardware_id]: by_id[hardware_id] for hardware_id in by_id}
    devices = {f"gpu={name}": device_spec for name, device_spec in (by_id | by_index).items()}
    documents: dict[str, dict[str, Any]] = {"gpu": _empty_spec(spec, "gpu")}
    for name, device_spec in {**devices, **spec.extras}.items():
        kind, _, device = name.partition("=")
        document = documents.setdefault(kind, _empty_spec(spec, kind))
        # One device without edits would make the whole file invalid.
        if device_spec.device_nodes:
            document["devices"].append(
                {"name": device, "containerEdits": _edits(root, spec, device_spec)}
            )

    hooks = [guarded(name, command) for name, command in spec.hooks.items()]
    common = {"env": [f"{name}={value}" for name, value in spec.env.items()], "hooks": hooks}
    documents["gpu"]["containerEdits"] = _edits(root, spec, spec.common) | _without_empty(common)
    return documents


def _empty_spec(spec: InjectionSpec, kind: str) -> dict[str, Any]:
    return {"cdiVersion": VERSION, "kind": f"{spec.cdi_vendor}/{kind}", "devices": []}


def _edits(root: Root, spec: InjectionSpec, device_spec: DeviceSpec) -> dict[str, Any]:
    mounts = [
        {
            "hostPath": file_link(spec, file),
            "containerPath": path,
            "options": ["noexec" if file.is_socket else "ro", *BIND],
        }
        for file in device_spec.files
        for path in file.container_paths
    ]
    nodes = [_node(root, path) for path in device_spec.device_nodes]
    return _without_empty({"deviceNodes": nodes, "mounts": mounts})


def _node(root: Root, path: str) -> dict[str, Any]:
    """Returns the CDI entry for a device node.

    It includes the device number, so that a new number changes the file and the runtime rereads it.
    """
    status, number = root.path(path).stat(), root.device_number(path) or 0
    node = {"path": path, "type": "c", "major": os.major(number), "minor": os.minor(number)}
    # With no `uid` or `gid`, the runtime gives the node to the container's user and group.
    group = {"gid": status.st_gid} if status.st_gid else {}
    return {**node, **group, "fileMode": status.st_mode & 0o777, "permissions": "rw"}


def _without_empty(edits: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in edits.items() if value}
