"""Container edits: gpunode's three injection modes, and the assembly of one container's edits.

These modes name a device by its hardware ID alone, so a checkpointed response stays right when GPUs
are renumbered.
"""

import posixpath
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpunode.model import ContainerEdits, Device, DriverFile, Injection, InjectionSpec, Mount
from gpunode.resources.injection.staging import (
    COMMON,
    device_directory,
    file_link,
    shared_directory,
)


def edits_for(injection: Injection, devices: Sequence[Device]) -> ContainerEdits:
    """Returns the edits for a container that gets these devices."""
    of_devices = (injection.by_device[device.id] for device in devices)
    parts = [injection.before, *of_devices, injection.after]
    annotations = _joined(part.annotations for part in parts)
    edits = ContainerEdits(
        _joined(part.env for part in parts),
        tuple(mount for part in parts for mount in part.mounts),
        {path: source for part in parts for path, source in part.devices.items()},
        # CDI requires a key that no other response for the same container has.
        {f"{key}_{uuid.uuid4()}": names for key, names in annotations.items()},
        tuple(name for part in parts for name in part.cdi_devices),
    )
    for device in devices:
        edits |= device.sharing_edits
    return edits


def through_cdi(spec: InjectionSpec, hardware_ids: Sequence[str]) -> Injection:
    """Returns the injection that names devices of our CDI specs."""

    def naming(*names: str) -> ContainerEdits:
        return ContainerEdits(cdi_devices=tuple(f"{spec.cdi_vendor}/{name}" for name in names))

    by_device = {hardware_id: naming(f"gpu={hardware_id}") for hardware_id in hardware_ids}
    env = ContainerEdits({**spec.env, **spec.default_env})
    return Injection("cdi", by_device, env, naming(*spec.enabled_extras))


def through_runtime(spec: InjectionSpec, hardware_ids: Sequence[str]) -> Injection:
    """Returns the injection that has the vendor's runtime add the driver and run its hooks."""
    assert spec.runtime
    by_device = {
        hardware_id: replace(
            _own_nodes(spec, hardware_id), env={spec.runtime.variable: hardware_id}
        )
        for hardware_id in hardware_ids
    }
    return Injection("runtime", by_device, _shared_nodes_and_files(spec, spec.runtime.files))


def directly(spec: InjectionSpec, hardware_ids: Sequence[str]) -> Injection:
    """Returns the injection that lists the device nodes and the driver's files themselves."""
    by_device = {hardware_id: _own_nodes(spec, hardware_id) for hardware_id in hardware_ids}
    shared = _shared_nodes_and_files(spec, (*spec.common.files, *spec.direct_files))
    return Injection("direct", by_device, replace(shared, env={**spec.env, **spec.default_env}))


def _joined(mappings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Merges the mappings. The values of a key that several have are joined with commas."""
    joined: dict[str, str] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            joined[key] = f"{joined[key]},{value}" if key in joined else value
    return joined


def _own_nodes(spec: InjectionSpec, hardware_id: str) -> ContainerEdits:
    return ContainerEdits(devices=_nodes_in(spec, [device_directory(spec, hardware_id)]))


def _shared_nodes_and_files(spec: InjectionSpec, files: Iterable[DriverFile]) -> ContainerEdits:
    directories = [shared_directory(spec, name) for name in (COMMON, *spec.enabled_extras)]
    mounts = tuple(
        Mount(path, file_link(spec, file), is_read_only=not file.is_socket)
        for file in (
            *files,
            *(file for name in spec.enabled_extras for file in spec.extras[name].files),
        )
        for path in file.container_paths
    )
    return ContainerEdits(mounts=mounts, devices=_nodes_in(spec, directories))


def _nodes_in(spec: InjectionSpec, directories: Iterable[str]) -> dict[str, str]:
    """Returns the device entries that put the nodes of these directories in a container's /dev.

    Given a directory, a runtime adds the nodes that are in it when the container starts. Kubelet
    keeps only one device for each container path, so each entry spells /dev differently.
    """
    return {f"/dev/{spec.vendor}-{posixpath.basename(path)}/..": path for path in directories}
