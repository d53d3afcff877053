"""Records a host's GPUs as a simulator profile, without changing anything."""

import uuid
from dataclasses import replace

from gpunode import __version__
from gpunode.host import pci
from gpunode.model import PciDevice
from gpunode.sim import amd_capture
from gpunode.sim.amd_profile import AmdProfile
from gpunode.sim.profile import SimulatedGpu, SimulatorProfile
from gpunode.sim.tree import SimulatedRoot
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.worker_client import WorkerError, WorkerProcess
from gpunode.vendors.amd.vendor import Amd
from gpunode.vendors.nvidia.fields import FIELDS
from gpunode.vendors.nvidia.kernel import PCI_VENDOR
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE, ask_worker
from gpunode.vendors.nvidia.nvml.report import GpuReport, NvmlReport, NvmlRequest
from gpunode.vendors.nvidia.vendor import Nvidia

CONTROLLER_3D = 0x030200
EVERYTHING = NvmlRequest(meters=[field.meter for field in FIELDS])
SAMPLE_SECONDS = 0.25


async def capture(nvidia: Nvidia, clock: Clock, amd: Amd | None = None) -> SimulatorProfile:
    amd_part = await amd_capture.capture(amd, clock) if amd else AmdProfile()
    is_amd_only = amd_part.gpus and not nvidia.source.pci_gpus()
    report = NvmlReport() if is_amd_only else await _read(nvidia, clock)
    devices = {device.address: device for device in pci.find_gpus(nvidia.root, PCI_VENDOR) or ()}
    source = "a simulation" if isinstance(nvidia.root, SimulatedRoot) else "a host"
    return SimulatorProfile(
        origin=f"captured from {source} by gpunode {__version__}",
        driver_version=report.driver_version,
        cuda_version=report.cuda_version,
        gpus=tuple(_record(nvidia.root, gpu, devices) for gpu in report.gpus),
        amd=amd_part,
    )


def anonymised(profile: SimulatorProfile) -> SimulatorProfile:
    """Returns the profile with its UUIDs and serial numbers replaced."""
    gpus = []
    for index, gpu in enumerate(profile.gpus):
        serial = gpu.identity.serial and f"{index:013}"
        identity = replace(gpu.identity, uuid=f"GPU-{uuid.uuid4()}", serial=serial)
        devices = tuple(replace(d, uuid=f"MIG-{uuid.uuid4()}") for d in gpu.structure.mig_devices)
        clique = gpu.structure.clique and f"{uuid.UUID(int=1)}.0"
        structure = replace(gpu.structure, mig_devices=devices, clique=clique)
        gpus.append(replace(gpu, identity=identity, structure=structure))
    amd_gpus = []
    for index, card in enumerate(profile.amd.gpus, len(gpus)):
        masked = {"serial_number": f"{index:013}"} if "serial_number" in card.files else {}
        amd_gpus.append(replace(card, files={**card.files, **masked}))
    return replace(profile, gpus=tuple(gpus), amd=replace(profile.amd, gpus=tuple(amd_gpus)))


async def _read(nvidia: Nvidia, clock: Clock) -> NvmlReport:
    try:
        async with WorkerProcess(nvidia.worker_command, clock) as worker:
            # Rates and profiling metrics are computed from two polls.
            await ask_worker(worker, FIRST_DEADLINE, EVERYTHING)
            await clock.sleep(SAMPLE_SECONDS)
            report = await ask_worker(worker, FIRST_DEADLINE, EVERYTHING)
    except WorkerError as error:
        raise GpunodeError(f"nothing to capture: NVML failed: {error}") from None
    if not report.gpus:
        cause = report.failure.message if report.failure else "no GPU"
        raise GpunodeError(f"nothing to capture: NVML says: {cause}\nCheck that nvidia-smi works.")
    return report


def _record(root: Root, gpu: GpuReport, devices: dict[str, PciDevice]) -> SimulatedGpu:
    if gpu.failure or not gpu.identity:
        cause = gpu.failure.message if gpu.failure else "no identity"
        raise GpunodeError(f"GPU {gpu.index} cannot be captured: {cause}")
    # A sandbox may hide the PCI address and the minor number, and a simulated GPU needs both.
    address = gpu.identity.pci_address or f"0000:{gpu.index + 1:02x}:00.0"
    minor = gpu.index if gpu.identity.minor is None else gpu.identity.minor
    device = devices.get(address) or PciDevice(address, PCI_VENDOR, None, CONTROLLER_3D)
    identity = replace(gpu.identity, pci_address=address, minor=minor)
    device = replace(device, driver=None)
    slot_width = pci.slot_width(root, address)
    return SimulatedGpu(device, identity, gpu.telemetry, gpu.structure, gpu.meters, slot_width)
