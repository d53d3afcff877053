"""The two replies of the `auto` strategy. Both name a GPU by its ID alone."""

import posixpath
from collections.abc import Sequence

from gpunode.injection.staging import COMMON, file_link, shared_directory, unit_directory
from gpunode.model import Edits, Kit, Mount


def through_cdi(kit: Kit, unit_ids: Sequence[str]) -> Edits:
    names = [*(f"gpu={unit_id}" for unit_id in unit_ids), *kit.chosen]
    return Edits(kit.env, cdi_devices=tuple(f"{kit.cdi_vendor}/{name}" for name in names))


def directly(kit: Kit, unit_ids: Sequence[str]) -> Edits:
    """Given a directory, a runtime adds the nodes that it holds when the container starts."""
    directories = [shared_directory(kit, name) for name in (COMMON, *kit.chosen)]
    directories += (unit_directory(kit, unit_id) for unit_id in unit_ids)
    # Each goes to /dev. Kubelet keeps only one device for each spelling of a container's path.
    devices = {f"/dev/{kit.vendor}-{posixpath.basename(each)}/..": each for each in directories}
    mounts = tuple(
        Mount(path, file_link(kit, file), is_read_only=not file.is_writable)
        for parts in (kit.common, *(kit.extras[name] for name in kit.chosen))
        for file in parts.files
        for path in file.container_paths
    )
    return Edits(kit.env, mounts, devices)
