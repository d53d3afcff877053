"""Pure functions from a layout to each GPU's target, and to the places of its instances."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpunode.config.mig import LayoutEntry
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed
from gpunode.vendors.nvidia.mig.state import Instance, MigGpu, Shape, Target, slices_of

# A shape's name, and the sizes of the compute instances in it.
Wanted = tuple[str, tuple[int, ...]]


def targets_of(layout: Sequence[LayoutEntry], gpus: Sequence[MigGpu]) -> dict[str, Target]:
    """By PCI address. The last entry that selects a GPU counts, and with none it stays as it is."""
    if unread := [gpu for gpu in gpus if gpu.failure]:
        raise GpunodeError(f"GPU {unread[0].index} cannot be read: {unread[0].failure}")
    targets = {}
    for entry in layout:
        chosen = [gpu for gpu in gpus if entry.selects(gpu.index, (gpu.pci_id, gpu.subsystem_id))]
        if not entry.models and (absent := {*(entry.indexes or ())} - {g.index for g in gpus}):
            raise GpunodeError(f"the layout names GPU {min(absent)}, and there is none")
        for gpu in chosen:
            if gpu.is_enabled is not None:
                targets[gpu.address] = Target(entry.is_enabled, dict(entry.devices))
            elif entry.is_enabled and (entry.indexes or entry.models):
                raise GpunodeError(f"the layout divides GPU {gpu.index}, which has no MIG")
    if not targets and any(entry.is_enabled for entry in layout):
        raise GpunodeError("the layout selects no GPU of this host that has MIG")
    return targets


def place(gpu: MigGpu, target: Target) -> tuple[Instance, ...]:
    shapes = {shape.name: shape for shape in gpu.shapes}
    if target.instances is not None and all(each.shape in shapes for each in target.instances):
        return target.instances
    wanted = list(_instances(target.devices))
    if unknown := sorted({name for name, _ in wanted} - shapes.keys()):
        raise GpunodeError(f"GPU {gpu.index} has no {listed(unknown)}; it has {listed(shapes, 20)}")
    counts, room = Counter(name for name, _ in wanted), max(map(slices_of, shapes), default=0)
    placed = None
    if all(count <= shapes[name].limit for name, count in counts.items()) and (
        sum(slices_of(name) for name, _ in wanted) <= room
    ):
        wanted.sort(key=lambda each: (-shapes[each[0]].size, each))
        placed = _arrange(wanted, shapes, frozenset())
    if placed is None:
        raise GpunodeError(f"GPU {gpu.index} has no room for {target}")
    return placed


def _instances(devices: Mapping[str, int]) -> Iterator[Wanted]:
    """Compute instances such as 1c.3g.20gb share as few GPU instances as can be."""
    sizes: dict[str, list[int]] = {}
    for name, count in devices.items():
        computes, _, shape = name.rpartition("c.")
        if int(computes or 0) > slices_of(shape):
            raise GpunodeError(f"{name} is larger than its GPU instance")
        sizes.setdefault(shape, []).extend([int(computes or slices_of(shape))] * count)
    for shape, own in sizes.items():
        groups: list[list[int]] = []
        for size in sorted(own, reverse=True):
            roomy = (group for group in groups if sum(group) + size <= slices_of(shape))
            if (group := next(roomy, None)) is None:
                groups.append(group := [])
            group.append(size)
        yield from ((shape, tuple(group)) for group in groups)


def _arrange(
    wanted: Sequence[Wanted], shapes: Mapping[str, Shape], taken: frozenset[int]
) -> tuple[Instance, ...] | None:
    if not wanted:
        return ()
    name, computes = wanted[0]
    for start in shapes[name].starts:
        span = frozenset(range(start, start + shapes[name].size))
        if not span & taken and (rest := _arrange(wanted[1:], shapes, taken | span)) is not None:
            return Instance(name, start, computes), *rest
    return None
