"""The MIG state of a simulated GPU, with the geometry of the A100 and the H100."""

import time
import uuid
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia.nvml.report import FABRIC_IN_PROGRESS, MigDevice


class InstanceKind(NamedTuple):
    """A GPU instance profile: its compute slices, eighths of memory, placements and count."""

    slices: int
    eighths: int
    starts: tuple[int, ...]
    limit: int
    suffix: str = ""


# Keyed by the profile's number in NVML's profile queries.
KINDS = {
    0: InstanceKind(1, 1, tuple(range(7)), 7),
    1: InstanceKind(2, 2, (0, 2, 4), 3),
    2: InstanceKind(3, 4, (0, 4), 2),
    3: InstanceKind(4, 4, (0,), 1),
    4: InstanceKind(7, 8, (0,), 1),
    7: InstanceKind(1, 1, tuple(range(7)), 1, "+me"),
    9: InstanceKind(1, 2, (0, 2, 4, 6), 4),
}
# The memory that the driver reserves in each eighth of the GPU's memory.
OVERHEAD_MIB = 128


class ComputeKind(NamedTuple):
    """A compute instance profile, with the multiprocessors that it has on an H100."""

    slices: int
    multiprocessors: int


# Keyed by the profile's number in NVML's profile queries.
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
    """A MIG GPU instance, with a MIG device for each of its compute instances."""

    id: int
    kind: int
    start: int
    devices: tuple[MigDevice, ...] = ()

    @property
    def span(self) -> set[int]:
        return set(range(self.start, self.start + KINDS[self.kind].eighths))


@dataclass(frozen=True)
class MigState:
    """The MIG mode and instances that NVML calls have set on one GPU since the boot."""

    gpu: int
    is_enabled: bool
    will_be_enabled: bool
    instances: tuple[GpuInstance, ...] = ()
    # The monotonic time at which the GPU finishes registering with the fabric after its last reset.
    registered_at: float = 0
    # The driver suspends that registration for as long as any GPU instance exists. A GPU that had
    # not finished registering stays in this state until then.
    suspended_fabric_state: int | None = None

    def applied_to(self, gpu: SimulatedGpu) -> SimulatedGpu:
        made = (device for instance in self.instances for device in instance.devices)
        devices = tuple(replace(device, index=index) for index, device in enumerate(made))
        structure = replace(gpu.structure, mig_mode=self.is_enabled, mig_devices=devices)
        state = gpu.telemetry.fabric_state
        if state and time.monotonic() < self.registered_at:
            state = FABRIC_IN_PROGRESS
        telemetry = replace(gpu.telemetry, fabric_state=self.suspended_fabric_state or state)
        return replace(gpu, structure=structure, telemetry=telemetry)


def initial_mig_state(gpu: SimulatedGpu, position: int) -> MigState:
    """Returns the simulator profile's MIG state, with each instance in the first free placement."""
    by_id: dict[int, list[MigDevice]] = {}
    for device in sorted(gpu.structure.mig_devices, key=lambda mig: -mig.memory_mib):
        by_id.setdefault(device.gpu_instance, []).append(device)
    instances: list[GpuInstance] = []
    for number, devices in by_id.items():
        kind = min(KINDS, key=partial(_distance, gpu, devices[0]))
        choices = [GpuInstance(number, kind, at, tuple(devices)) for at in KINDS[kind].starts]
        free = (new for new in choices if not any(new.span & i.span for i in instances))
        instances.append(next(free, choices[0]))
    is_enabled = bool(gpu.structure.mig_mode)
    return MigState(position, is_enabled, is_enabled, tuple(instances))


def memory_mib(gpu: SimulatedGpu, kind: int) -> int:
    eighth = (gpu.telemetry.memory_total_bytes or 0) >> 23
    return max(0, KINDS[kind].eighths * (eighth - OVERHEAD_MIB))


def compute_kinds(gpu: SimulatedGpu, instance: GpuInstance) -> dict[int, ComputeKind]:
    """Returns the compute instance profiles that a GPU instance supports."""
    kind = KINDS[instance.kind]
    available = {n: size for n, size in COMPUTE_KINDS.items() if size.slices <= kind.slices}
    is_before_hopper = float(gpu.structure.compute_capability or 0) < 9
    if is_before_hopper or kind.eighths == 1:
        del available[LARGER_SINGLE_SLICE]
    return available


def compute_kind_of(device: MigDevice) -> int:
    """Returns the number of the profile from which a compute instance was created."""
    if COMPUTE_KINDS[LARGER_SINGLE_SLICE] == (device.compute_slices, device.multiprocessors):
        return LARGER_SINGLE_SLICE
    return next(n for n, kind in COMPUTE_KINDS.items() if kind.slices == device.compute_slices)


def new_device(gpu: SimulatedGpu, instance: GpuInstance, compute: ComputeKind) -> MigDevice:
    """Returns a new MIG device. As on a real GPU, its UUID depends on its placement."""
    kind, number = KINDS[instance.kind], len(instance.devices)
    name = uuid.uuid5(uuid.NAMESPACE_OID, f"{gpu.identity.uuid}/{instance.id}/{number}")
    sizes = kind.slices, compute.slices, memory_mib(gpu, instance.kind)
    device = MigDevice(f"MIG-{name}", 0, instance.id, *sizes, number, kind.suffix)
    return replace(device, multiprocessors=compute.multiprocessors)


def _distance(gpu: SimulatedGpu, device: MigDevice, kind: int) -> tuple[bool, bool, int]:
    unlike = KINDS[kind].suffix != device.suffix, KINDS[kind].slices != device.gpu_slices
    return *unlike, abs(memory_mib(gpu, kind) - device.memory_mib)
