"""How a simulated GPU is divided, by the geometry of the A100 and the H100."""

import time
import uuid
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia.nvml.report import FABRIC_IN_PROGRESS, MigDevice


class Kind(NamedTuple):
    slices: int
    eighths: int
    starts: tuple[int, ...]
    limit: int
    suffix: str = ""


# By the number under which NVML is asked for it.
KINDS = {
    0: Kind(1, 1, tuple(range(7)), 7),
    1: Kind(2, 2, (0, 2, 4), 3),
    2: Kind(3, 4, (0, 4), 2),
    3: Kind(4, 4, (0,), 1),
    4: Kind(7, 8, (0,), 1),
    7: Kind(1, 1, tuple(range(7)), 1, "+me"),
    9: Kind(1, 2, (0, 2, 4, 6), 4),
}
# What the driver keeps of each eighth of the memory.
OVERHEAD_MIB = 128


class ComputeKind(NamedTuple):
    """A compute instance profile, with the multiprocessors that it has on an H100."""

    slices: int
    multiprocessors: int


# By the number under which NVML is asked for it.
COMPUTE_KINDS = {
    0: ComputeKind(1, 16),
    1: ComputeKind(2, 32),
    2: ComputeKind(3, 60),
    3: ComputeKind(4, 64),
    4: ComputeKind(7, 132),
    7: ComputeKind(1, 26),
}
# COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1, which an A100 does not have.
LARGER_SINGLE_SLICE = 7


@dataclass(frozen=True)
class GpuInstance:
    id: int
    kind: int
    start: int
    devices: tuple[MigDevice, ...] = ()

    @property
    def span(self) -> set[int]:
        return set(range(self.start, self.start + KINDS[self.kind].eighths))


@dataclass(frozen=True)
class Division:
    """What NVML's calls have made of the GPU at this position, since the boot."""

    gpu: int
    is_enabled: bool
    will_be_enabled: bool
    instances: tuple[GpuInstance, ...] = ()
    # On the monotonic clock: when it has registered with the fabric again after its last reset.
    registered_at: float = 0
    # The driver suspends that registration from the first GPU instance until the last has gone.
    # A GPU that had no answer by then stays in this state.
    suspended_fabric_state: int | None = None

    def applied_to(self, gpu: SimulatedGpu) -> SimulatedGpu:
        made = (device for each in self.instances for device in each.devices)
        devices = tuple(replace(device, index=index) for index, device in enumerate(made))
        structure = replace(gpu.structure, mig_mode=self.is_enabled, mig_devices=devices)
        state = gpu.telemetry.fabric_state
        if state and time.monotonic() < self.registered_at:
            state = FABRIC_IN_PROGRESS
        telemetry = replace(gpu.telemetry, fabric_state=self.suspended_fabric_state or state)
        return replace(gpu, structure=structure, telemetry=telemetry)


def as_fitted(gpu: SimulatedGpu, position: int) -> Division:
    """A profile names no places, so each instance gets the first that is free."""
    by_id: dict[int, list[MigDevice]] = {}
    for device in sorted(gpu.structure.mig_devices, key=lambda each: -each.memory_mib):
        by_id.setdefault(device.gpu_instance, []).append(device)
    instances: list[GpuInstance] = []
    for number, devices in by_id.items():
        kind = min(KINDS, key=partial(_distance, gpu, devices[0]))
        choices = [GpuInstance(number, kind, at, tuple(devices)) for at in KINDS[kind].starts]
        free = (each for each in choices if not any(each.span & i.span for i in instances))
        instances.append(next(free, choices[0]))
    is_enabled = bool(gpu.structure.mig_mode)
    return Division(position, is_enabled, is_enabled, tuple(instances))


def memory_mib(gpu: SimulatedGpu, kind: int) -> int:
    eighth = (gpu.telemetry.memory_total_bytes or 0) >> 23
    return max(0, KINDS[kind].eighths * (eighth - OVERHEAD_MIB))


def compute_kinds(gpu: SimulatedGpu, instance: GpuInstance) -> dict[int, ComputeKind]:
    """The compute instance profiles that a GPU instance offers."""
    kind = KINDS[instance.kind]
    offered = {n: each for n, each in COMPUTE_KINDS.items() if each.slices <= kind.slices}
    is_before_hopper = float(gpu.structure.compute_capability or 0) < 9
    if is_before_hopper or kind.eighths == 1:
        del offered[LARGER_SINGLE_SLICE]
    return offered


def compute_kind_of(device: MigDevice) -> int:
    """The number of the profile that a compute instance was made from."""
    if COMPUTE_KINDS[LARGER_SINGLE_SLICE] == (device.compute_slices, device.multiprocessors):
        return LARGER_SINGLE_SLICE
    return next(n for n, kind in COMPUTE_KINDS.items() if kind.slices == device.compute_slices)


def new_device(gpu: SimulatedGpu, instance: GpuInstance, compute: ComputeKind) -> MigDevice:
    """As on a real GPU, its UUID follows from its place."""
    kind, number = KINDS[instance.kind], len(instance.devices)
    name = uuid.uuid5(uuid.NAMESPACE_OID, f"{gpu.identity.uuid}/{instance.id}/{number}")
    sizes = kind.slices, compute.slices, memory_mib(gpu, instance.kind)
    device = MigDevice(f"MIG-{name}", 0, instance.id, *sizes, number, kind.suffix)
    return replace(device, multiprocessors=compute.multiprocessors)


def _distance(gpu: SimulatedGpu, device: MigDevice, kind: int) -> tuple[bool, bool, int]:
    unlike = KINDS[kind].suffix != device.suffix, KINDS[kind].slices != device.gpu_slices
    return *unlike, abs(memory_mib(gpu, kind) - device.memory_mib)
