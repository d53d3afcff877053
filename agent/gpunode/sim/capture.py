"""Records a host as a profile. It only reads."""

import uuid
from dataclasses import replace

from gpunode import __version__
from gpunode.host import pci
from gpunode.model import PciDevice
from gpunode.sim.amd import capture as amd_capture
from gpunode.sim.amd.profile import AmdProfile
from gpunode.sim.profile import Profile, SimulatedGpu
from gpunode.sim.tree import SimulatedRoot
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.worker_client import WorkerError, WorkerProcess
from gpunode.vendors.amd.vendor import Amd
from gpunode.vendors.nvidia.fields import FIELDS
from gpunode.vendors.nvidia.kernel import PCI_VENDOR
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE, ask_worker
from gpunode.vendors.nvidia.nvml.report import GpuReport, NvmlRequest, Report
from gpunode.vendors.nvidia.vendor import Nvidia

CONTROLLER_3D = 0x030200
EVERYTHING = NvmlRequest(meters=[each.meter for each in FIELDS])
SAMPLE_SECONDS = 0.25


async def capture(nvidia: Nvidia, clock: Clock, amd: Amd | None = None) -> Profile:
    of_amd = await amd_capture.capture(amd, clock) if amd else AmdProfile()
    report = (
        Report() if of_amd.gpus and not nvidia.source.pci_gpus() else await _read(nvidia, clock)
    )
    devices = {each.address: each for each in pci.find_gpus(nvidia.root, PCI_VENDOR) or ()}
    source = "a simulation" if isinstance(nvidia.root, SimulatedRoot) else "a host"
    return Profile(
        origin=f"captured from {source} by gpunode {__version__}",
        driver_version=report.driver_version,
        cuda_version=report.cuda_version,
        gpus=tuple(_record(nvidia.root, gpu, devices) for gpu in report.gpus),
        amd=of_amd,
    )


def anonymised(profile: Profile) -> Profile:
    """Without the values that identify a board."""
    gpus = []
    for index, gpu in enumerate(profile.gpus):
        serial = gpu.identity.serial and f"{index:013}"
        identity = replace(gpu.identity, uuid=f"GPU-{uuid.uuid4()}", serial=serial)
        devices = tuple(replace(d, uuid=f"MIG-{uuid.uuid4()}") for d in gpu.structure.mig_devices)
        clique = gpu.structure.clique and f"{uuid.UUID(int=1)}.0"
        structure = replace(gpu.structure, mig_devices=devices, clique=clique)
        gpus.append(replace(gpu, identity=identity, structure=structure))
    of_amd = (
        replace(
            gpu, files={k: f"{at:013}" if k == "serial_number" else v for k, v in gpu.files.items()}
        )
        for at, gpu in enumerate(profile.amd.gpus, len(gpus))
    )
    return replace(profile, gpus=tuple(gpus), amd=replace(profile.amd, gpus=tuple(of_amd)))


async def _read(nvidia: Nvidia, clock: Clock) -> Report:
    worker = WorkerProcess(nvidia.worker_command, clock)
    try:
        # Rates and profiling figures take two polls.
        await ask_worker(worker, FIRST_DEADLINE, EVERYTHING)
        await clock.sleep(SAMPLE_SECONDS)
        report = await ask_worker(worker, FIRST_DEADLINE, EVERYTHING)
    except WorkerError as error:
        raise GpunodeError(f"nothing to capture: NVML failed: {error}") from None
    finally:
        await worker.stop()
    if not report.gpus:
        cause = report.failure.message if report.failure else "no GPU"
        raise GpunodeError(f"nothing to capture: NVML says: {cause}\nDoes `nvidia-smi` work here?")
    return report


def _record(root: Root, gpu: GpuReport, devices: dict[str, PciDevice]) -> SimulatedGpu:
    if gpu.failure or not gpu.identity:
        cause = gpu.failure.message if gpu.failure else "no identity"
        raise GpunodeError(f"GPU {gpu.index} cannot be captured: {cause}")
    # A sandbox may hide these two, and a simulated GPU cannot do without them.
    address = gpu.identity.pci_address or f"0000:{gpu.index + 1:02x}:00.0"
    minor = gpu.index if gpu.identity.minor is None else gpu.identity.minor
    device = devices.get(address) or PciDevice(address, PCI_VENDOR, None, CONTROLLER_3D)
    identity = replace(gpu.identity, pci_address=address, minor=minor)
    device = replace(device, driver=None)
    slot_width = pci.slot_width(root, address)
    return SimulatedGpu(device, identity, gpu.telemetry, gpu.structure, gpu.meters, slot_width)
