"""Pure functions from what NVML and the kernel said to an inventory."""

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
from gpunode.vendors.nvidia import kernel, links, probes, problems
from gpunode.vendors.nvidia.generations import Flavour, generation, with_consoles_marked
from gpunode.vendors.nvidia.nvml import report
from gpunode.vendors.nvidia.nvml.report import GpuReport, Identity, Report
from gpunode.vendors.nvidia.topology import CapabilityNodes, makeup

EMPTY = Inventory("nvidia", "nvidia.com/gpu")
DRIVER_ABSENT = (report.DRIVER_NOT_LOADED, report.LIBRARY_NOT_FOUND)


@dataclass(frozen=True)
class KernelView:
    """What /sys, /proc and /dev show. `pci_gpus` is None when there is no sysfs to ask."""

    pci_gpus: tuple[PciDevice, ...] | None
    module_loaded: bool
    module_version: str | None
    present_nodes: frozenset[str]
    missing_nodes: frozenset[str]
    library_version: str | None = None
    module_flavour: Flavour | None = None
    # None on a host that has no switches to manage.
    fabric_manager_runs: bool | None = None
    capability_nodes: CapabilityNodes = field(default_factory=dict)
    # By a GPU's address: how many PCIe lanes its slot has, if that is known.
    slot_widths: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def pci_devices(self) -> tuple[PciDevice, ...]:
        return with_consoles_marked(self.pci_gpus or (), self.module_flavour, self.module_version)

    @property
    def host_gpus(self) -> list[PciDevice]:
        return [gpu for gpu in self.pci_devices if gpu.is_expected]


def without_gpus(view: KernelView, state: DriverState, problem: Problem) -> Inventory:
    return replace(EMPTY, driver=Driver(state), pci_devices=view.pci_devices, problems=(problem,))


def build_inventory(view: KernelView, nvml: Report) -> Inventory:
    if not nvml.gpus:
        return without_gpus(view, *_why_no_gpus(view, nvml.failure))
    found = [
        problems.gpu_failed(gpu.index, None, gpu.failure)
        for gpu in nvml.gpus
        if gpu.failure and not gpu.identity
    ]
    if unlisted := unlisted_gpus(view, nvml):
        found.append(problems.gpus_unlisted(unlisted))
    found += (_console_note(gpu) for gpu in view.pci_devices if gpu.is_ignored)
    if nvml.event_error:
        found.append(problems.events_unheard(nvml.event_error))
    return replace(
        EMPTY,
        driver=Driver(DriverState.READY, nvml.driver_version, _cuda_version(nvml.cuda_version)),
        pci_devices=view.pci_devices,
        gpus=tuple(_gpu(view, nvml, gpu, gpu.identity) for gpu in nvml.gpus if gpu.identity),
        shared_device_nodes=tuple(n for n in kernel.SHARED_NODES if n in view.present_nodes),
        problems=tuple(found),
    )


def unlisted_gpus(view: KernelView, nvml: Report) -> list[PciDevice]:
    """GPUs on the bus that NVML leaves out, as when an adapter failed to initialise."""
    if len(view.host_gpus) <= len(nvml.gpus):
        return []
    listed = {gpu.identity.pci_address for gpu in nvml.gpus if gpu.identity}
    return [gpu for gpu in view.host_gpus if gpu.address not in listed]


def preparation_may_help(view: KernelView, nvml: Report) -> bool:
    if view.module_loaded:
        # NVML cannot see a GPU that has no device node, so one too few may mean just that.
        return 0 < sum(bool(gpu.identity) for gpu in nvml.gpus) < len(view.host_gpus)
    # The library answered, so a driver has been installed, and nothing has loaded it yet.
    is_installed = nvml.failure is not None and nvml.failure.code == report.DRIVER_NOT_LOADED
    return is_installed and any(gpu.driver is None for gpu in view.host_gpus)


def _console_note(gpu: PciDevice) -> Problem:
    seen = f"the driver ignores the old display card at {gpu.address} ({generation(gpu).name})"
    return Problem(
        problem_ids.GPU_IGNORED, Severity.NOTE, seen, "Nothing. It is neither served nor counted."
    )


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


def _gpu(view: KernelView, nvml: Report, gpu: GpuReport, identity: Identity) -> Gpu:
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
        topology=makeup(gpu, identity.minor, view.capability_nodes),
        readings=Readings(
            temperature_celsius=telemetry.temperature_celsius,
            power_watts=None if milliwatts is None else milliwatts / 1000,
            utilization_percent=telemetry.gpu_utilization_percent,
            memory_used_bytes=telemetry.memory_used_bytes,
        ),
        meters={
            **{k: v for k, v in vars(telemetry).items() if v is not None},
            **gpu.meters.numbers,
        },
        instance_meters={int(key): each for key, each in gpu.meters.instances.items()},
        details=gpu.meters.texts,
        probes=probes.probes(gpu, view.fabric_manager_runs),
        links={
            **links.nvlinks(gpu, nvml.gpus, view.fabric_manager_runs is not None),
            **links.pcie_link(telemetry, view.slot_widths.get(identity.pci_address or "")),
        },
        fault=_fault(view, gpu, identity, own_nodes),
    )


def _fault(
    view: KernelView, gpu: GpuReport, identity: Identity, own_nodes: list[str]
) -> Problem | None:
    if gpu.failure:
        return problems.gpu_failed(gpu.index, identity.pci_address, gpu.failure)
    # Our own session outlives an upgrade of the library. A new pod's would not start.
    if view.module_version and view.library_version not in (None, view.module_version):
        return problems.version_mismatch(view.module_version)
    if view.module_loaded and not own_nodes:
        return problems.node_unknown(gpu.index)
    if missing := view.missing_nodes & {*kernel.ESSENTIAL_NODES, *own_nodes}:
        return problems.nodes_missing(missing)
    return None


def _cuda_version(number: int | None) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None
