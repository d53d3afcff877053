"""The three replies of the `auto` strategy. Each names a GPU by its ID alone."""

import posixpath
from collections.abc import Iterable, Sequence

from gpunode.injection.staging import COMMON, file_link, shared_directory, unit_directory
from gpunode.model import Edits, File, Kit, Mount


def through_cdi(kit: Kit, unit_ids: Sequence[str]) -> Edits:
    """Returns the reply that names devices of our CDI specs."""
    names = [*(f"gpu={unit_id}" for unit_id in unit_ids), *kit.chosen]
    devices = tuple(f"{kit.cdi_vendor}/{name}" for name in names)
    return Edits({**kit.env, **kit.default_env}, cdi_devices=devices)


def through_runtime(kit: Kit, unit_ids: Sequence[str]) -> Edits:
    """Returns the reply that has the vendor's runtime add the driver and run its hooks."""
    assert kit.runtime
    env = {kit.runtime.variable: ",".join(unit_ids)}
    return Edits(env) | _nodes_and_files(kit, unit_ids, kit.runtime.files)


def directly(kit: Kit, unit_ids: Sequence[str]) -> Edits:
    """Returns the reply that holds the device nodes and the driver's files themselves."""
    files = (*kit.common.files, *kit.direct_files)
    return Edits({**kit.env, **kit.default_env}) | _nodes_and_files(kit, unit_ids, files)


def _nodes_and_files(kit: Kit, unit_ids: Sequence[str], files: Iterable[File]) -> Edits:
    # Given a directory, a runtime adds the nodes that it holds when the container starts.
    directories = [shared_directory(kit, name) for name in (COMMON, *kit.chosen)]
    directories += (unit_directory(kit, unit_id) for unit_id in unit_ids)
    # Each goes to /dev. Kubelet keeps only one device for each spelling of a container's path.
    devices = {f"/dev/{kit.vendor}-{posixpath.basename(each)}/..": each for each in directories}
    mounts = tuple(
        Mount(path, file_link(kit, file), is_read_only=not file.is_socket)
        for file in (*files, *(file for name in kit.chosen for file in kit.extras[name].files))
        for path in file.container_paths
    )
    return Edits(mounts=mounts, devices=devices)
