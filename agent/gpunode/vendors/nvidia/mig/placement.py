"""Pure functions that give each GPU its part of a layout, and each GPU instance its placement."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpunode.config.compat.mig_parted import LayoutEntry
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed
from gpunode.vendors.nvidia.mig.state import (
    GpuInstance,
    GpuInstanceProfile,
    GpuLayout,
    MigGpu,
    compute_slices,
)


class UnplacedInstance(NamedTuple):
    """A GPU instance that has no placement yet."""

    profile: str
    # The size of each of its compute instances, in compute slices.
    computes: tuple[int, ...]


def resolve_layout(layout: Sequence[LayoutEntry], gpus: Sequence[MigGpu]) -> dict[str, GpuLayout]:
    """Returns the target of each GPU that the layout selects, by PCI address.

    The last entry that selects a GPU applies. A GPU that no entry selects is left as it is.
    """
    if unreadable := next((gpu for gpu in gpus if gpu.failure), None):
        raise GpunodeError(f"GPU {unreadable.index} cannot be read: {unreadable.failure}")
    targets = {}
    for entry in layout:
        absent = set(entry.indexes or ()) - {gpu.index for gpu in gpus}
        if absent and not entry.models:
            raise GpunodeError(f"the layout names GPU {min(absent)}, which this host does not have")
        for gpu in gpus:
            if not entry.selects(gpu.index, (gpu.pci_id, gpu.subsystem_id)):
                continue
            if gpu.is_enabled is not None:
                targets[gpu.address] = GpuLayout(entry.is_enabled, dict(entry.devices))
            elif entry.is_enabled and (entry.indexes or entry.models):
                raise GpunodeError(
                    f"the layout enables MIG on GPU {gpu.index}, which does not support MIG"
                )
    if not targets and any(entry.is_enabled for entry in layout):
        raise GpunodeError("the layout selects no GPU on this host that supports MIG")
    return targets


def place_instances(gpu: MigGpu, target: GpuLayout) -> tuple[GpuInstance, ...]:
    """Returns the GPU instances that give a GPU its target. Raises if they do not fit.

    Stored placements are reused, provided that the GPU supports their profiles.
    """
    profiles = {profile.name: profile for profile in gpu.profiles}
    stored = target.instances
    if stored is not None and all(instance.shape in profiles for instance in stored):
        return stored
    wanted = list(_group_into_gpu_instances(target.devices))
    counts = Counter(instance.profile for instance in wanted)
    if unknown := sorted(counts.keys() - profiles.keys()):
        raise GpunodeError(
            f"GPU {gpu.index} has no MIG profile {listed(unknown)}. "
            f"Its profiles are {listed(profiles, 20)}"
        )
    is_within_limits = all(count <= profiles[name].limit for name, count in counts.items())
    slices_needed = sum(compute_slices(instance.profile) for instance in wanted)
    if is_within_limits and slices_needed <= max(map(compute_slices, profiles), default=0):
        wanted.sort(key=lambda instance: (-profiles[instance.profile].size, instance))
        if (placed := _search_placements(wanted, profiles, frozenset())) is not None:
            return placed
    raise GpunodeError(f"GPU {gpu.index} has no room for {target}")


def _group_into_gpu_instances(devices: Mapping[str, int]) -> Iterator[UnplacedInstance]:
    """Yields the GPU instances that these MIG devices need.

    Compute instances, such as those of 1c.3g.20gb, are packed into as few as possible.
    """
    sizes_by_profile: dict[str, list[int]] = {}
    for name, count in devices.items():
        prefix, _, profile = name.rpartition("c.")
        size = int(prefix or compute_slices(profile))
        if size > compute_slices(profile):
            raise GpunodeError(f"the compute instance of {name} is larger than its GPU instance")
        sizes_by_profile.setdefault(profile, []).extend([size] * count)
    for profile, sizes in sizes_by_profile.items():
        groups: list[list[int]] = []
        for size in sorted(sizes, reverse=True):
            with_room = (group for group in groups if sum(group) + size <= compute_slices(profile))
            if (group := next(with_room, None)) is None:
                groups.append(group := [])
            group.append(size)
        yield from (UnplacedInstance(profile, tuple(group)) for group in groups)


def _search_placements(
    wanted: Sequence[UnplacedInstance],
    profiles: Mapping[str, GpuInstanceProfile],
    taken: frozenset[int],
) -> tuple[GpuInstance, ...] | None:
    """Returns the instances placed outside the `taken` memory slices, or None if that fails."""
    if not wanted:
        return ()
    name, computes = wanted[0]
    for start in profiles[name].starts:
        span = frozenset(range(start, start + profiles[name].size))
        if span & taken:
            continue
        if (rest := _search_placements(wanted[1:], profiles, taken | span)) is not None:
            return GpuInstance(name, start, computes), *rest
    return None
