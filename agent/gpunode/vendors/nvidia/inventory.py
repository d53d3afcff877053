"""Builds an inventory from NVML's report and the kernel's state. All functions are pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpunode.model import (
    Driver,
    DriverState,
    Gpu,
    Inventory,
    PciDevice,
    Problem,
    Readings,
    Severity,
    problem_ids,
)
from gpunode.vendors.nvidia import kernel, probes, problems
from gpunode.vendors.nvidia.generations import Flavour, generation, with_consoles_marked
from gpunode.vendors.nvidia.nvml import report
from gpunode.vendors.nvidia.nvml.report import GpuReport, Identity, NvmlReport
from gpunode.vendors.nvidia.topology import CapabilityNodes, gpu_topology

EMPTY = Inventory("nvidia", "nvidia.com/gpu")
DRIVER_ABSENT = (report.DRIVER_NOT_LOADED, report.LIBRARY_NOT_FOUND)


@dataclass(frozen=True)
class KernelView:
    """What /sys, /proc and /dev show of NVIDIA's GPUs and driver at one moment."""

    # None if there is no sysfs.
    pci_gpus: tuple[PciDevice, ...] | None
    module_loaded: bool
    module_version: str | None
    present_nodes: frozenset[str]
    missing_nodes: frozenset[str]
    library_version: str | None = None
    module_flavour: Flavour | None = None
    # None unless the host has NVSwitches and a GPU that does not report its fabric state.
    fabric_manager_runs: bool | None = None
    capability_nodes: CapabilityNodes = field(default_factory=dict)
    # The number of PCIe lanes of each GPU's slot, if known, by the GPU's address.
    slot_widths: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def pci_devices(self) -> tuple[PciDevice, ...]:
        """All NVIDIA GPUs on the bus, with the old display cards that the driver ignores marked."""
        return with_consoles_marked(self.pci_gpus or (), self.module_flavour, self.module_version)

    @property
    def host_gpus(self) -> list[PciDevice]:
        """The GPUs that the driver should list: not ignored, and not passed through to a VM."""
        return [gpu for gpu in self.pci_devices if gpu.is_expected]


def without_gpus(view: KernelView, state: DriverState, problem: Problem) -> Inventory:
    """Returns an inventory that has no GPUs, and the problem that explains why."""
    return replace(EMPTY, driver=Driver(state), pci_devices=view.pci_devices, problems=(problem,))


def build_inventory(view: KernelView, nvml: NvmlReport) -> Inventory:
    """Returns the GPUs that NVML identified, and a problem for each of the others."""
    if not nvml.gpus:
        return without_gpus(view, *_why_no_gpus(view, nvml.failure))
    found = [
        problems.gpu_failed(gpu.index, None, gpu.failure)
        for gpu in nvml.gpus
        if gpu.failure and not gpu.identity
    ]
    if unlisted := unlisted_gpus(view, nvml):
        found.append(problems.gpus_unlisted(unlisted))
    found += (_ignored_card_note(gpu) for gpu in view.pci_devices if gpu.is_ignored)
    if nvml.event_error:
        found.append(problems.events_unavailable(nvml.event_error))
    return replace(
        EMPTY,
        driver=Driver(DriverState.READY, nvml.driver_version, _cuda_version(nvml.cuda_version)),
        pci_devices=view.pci_devices,
        gpus=tuple(_build_gpu(view, nvml, gpu, gpu.identity) for gpu in nvml.gpus if gpu.identity),
        shared_device_nodes=tuple(
            node for node in kernel.SHARED_NODES if node in view.present_nodes
        ),
        problems=tuple(found),
    )


def unlisted_gpus(view: KernelView, nvml: NvmlReport) -> list[PciDevice]:
    """Returns the GPUs on the bus that NVML omits, for example after they failed to initialise."""
    if len(view.host_gpus) <= len(nvml.gpus):
        return []
    listed = {gpu.identity.pci_address for gpu in nvml.gpus if gpu.identity}
    return [gpu for gpu in view.host_gpus if gpu.address not in listed]


def preparation_may_help(view: KernelView, nvml: NvmlReport) -> bool:
    """Returns whether loading the module or creating device nodes could make GPUs appear."""
    if view.module_loaded:
        # NVML cannot see a GPU that has no device node, so a missing GPU may only lack its node.
        return 0 < sum(bool(gpu.identity) for gpu in nvml.gpus) < len(view.host_gpus)
    # This error comes from the library, so a driver is installed and nothing has loaded it yet.
    is_installed = nvml.failure is not None and nvml.failure.code == report.DRIVER_NOT_LOADED
    return is_installed and any(gpu.driver is None for gpu in view.host_gpus)


def _ignored_card_note(gpu: PciDevice) -> Problem:
    seen = f"the driver ignores the old display card at {gpu.address} ({generation(gpu).name})"
    fix = "Nothing needs doing. The card is neither advertised nor counted."
    return Problem(problem_ids.GPU_IGNORED, Severity.NOTE, seen, fix)


def _why_no_gpus(view: KernelView, failure: report.Failure | None) -> tuple[DriverState, Problem]:
    if view.pci_gpus is not None and not view.host_gpus:
        return DriverState.NO_HARDWARE, problems.no_hardware(len(view.pci_gpus))
    if failure is None:
        return DriverState.FAILED, problems.nvml_failed("it lists no GPU")
    if failure.code in DRIVER_ABSENT and not view.module_loaded:
        return DriverState.WAITING, problems.module_missing(view.host_gpus)
    if failure.code == report.LIBRARY_NOT_FOUND:
        return DriverState.WAITING, problems.library_missing()
    if failure.code == report.LIB_RM_VERSION_MISMATCH:
        return DriverState.FAILED, problems.version_mismatch(view.module_version)
    if kernel.CONTROL_NODE in view.missing_nodes:
        return DriverState.WAITING, problems.nodes_missing(view.missing_nodes)
    return DriverState.FAILED, problems.nvml_failed(failure.message)


def _build_gpu(view: KernelView, nvml: NvmlReport, gpu: GpuReport, identity: Identity) -> Gpu:
    telemetry = gpu.telemetry
    milliwatts = telemetry.power_milliwatts
    numa_nodes = {device.address: device.numa_node for device in view.pci_gpus or ()}
    own_nodes = [] if identity.minor is None else [kernel.gpu_node(identity.minor)]
    return Gpu(
        id=identity.uuid,
        index=gpu.index,
        pci_address=identity.pci_address,
        product=identity.name,
        serial=identity.serial,
        memory_bytes=telemetry.memory_total_bytes,
        numa_node=numa_nodes.get(identity.pci_address or ""),
        device_nodes=tuple(node for node in own_nodes if node in view.present_nodes),
        topology=gpu_topology(gpu, identity.minor, view.capability_nodes),
        readings=Readings(
            temperature_celsius=telemetry.temperature_celsius,
            power_watts=None if milliwatts is None else milliwatts / 1000,
            utilization_percent=telemetry.gpu_utilization_percent,
            memory_used_bytes=telemetry.memory_used_bytes,
        ),
        meters={
            **{name: value for name, value in vars(telemetry).items() if value is not None},
            **gpu.meters.numbers,
        },
        instance_meters={int(key): meters for key, meters in gpu.meters.instances.items()},
        details=gpu.meters.texts,
        probes=probes.probes(gpu, view.fabric_manager_runs),
        links={
            **probes.nvlinks(gpu, nvml.gpus, view.fabric_manager_runs is not None),
            **probes.pcie_link(telemetry, view.slot_widths.get(identity.pci_address or "")),
        },
        fault=_find_fault(view, gpu, identity, own_nodes),
    )


def _find_fault(
    view: KernelView, gpu: GpuReport, identity: Identity, own_nodes: list[str]
) -> Problem | None:
    """Returns the reason why a new pod could not use this GPU, if there is one."""
    if gpu.failure:
        return problems.gpu_failed(gpu.index, identity.pci_address, gpu.failure)
    # The worker keeps running after the library is upgraded, but NVML would not start in a new pod.
    if view.module_version and view.library_version not in (None, view.module_version):
        return problems.version_mismatch(view.module_version)
    if view.module_loaded and not own_nodes:
        return problems.node_unknown(gpu.index)
    if missing := view.missing_nodes & {*kernel.ESSENTIAL_NODES, *own_nodes}:
        return problems.nodes_missing(missing)
    return None


def _cuda_version(number: int | None) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None
