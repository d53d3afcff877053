"""A GPU's NVLinks and PCIe link, each with the value that it should have."""

from collections.abc import Sequence

from gpunode.model import LinkReading
from gpunode.vendors.nvidia.nvml.report import GpuReport, Telemetry

# An idle GPU narrows and slows its PCIe link to save power.
BUSY_PERCENT = 20


def nvlinks(
    gpu: GpuReport, host_gpus: Sequence[GpuReport], host_has_switches: bool
) -> dict[str, LinkReading]:
    """The number of NVLinks that are up, by its rule's code."""
    telemetry = gpu.telemetry
    if telemetry.nvlinks_up is None:
        return {}
    is_switched = host_has_switches or bool(telemetry.fabric_state)
    # MIG shuts a GPU's links down. Without switches, those are also its peers' links.
    ends = [gpu] if is_switched else host_gpus
    is_off = any(end.structure.mig_mode for end in ends)
    # Only switches are wired to every link. A card may lack its bridge, and a virtual machine
    # with one GPU of an HGX board has all of its links turned off.
    has_peer = any(other.telemetry.nvlinks_up for other in host_gpus if other is not gpu)
    expected = telemetry.nvlink_count if is_switched and has_peer else None
    return {"nvlink.down": LinkReading(telemetry.nvlinks_up, expected=expected, is_off=is_off)}


def pcie_link(telemetry: Telemetry, slot_width: int | None) -> dict[str, LinkReading]:
    """The PCIe link's width and generation, by their rules' codes."""
    is_idle = (telemetry.gpu_utilization_percent or 0) < BUSY_PERCENT
    readings = {}
    if telemetry.pcie_width is not None:
        # NVML's maximum is not trusted alone, since it may be the card's whatever the slot has.
        expected = min(telemetry.pcie_max_width or 0, slot_width or 0) or None
        readings["pcie.narrow"] = LinkReading(telemetry.pcie_width, is_idle, expected)
    if telemetry.pcie_generation is not None:
        readings["pcie.slow"] = LinkReading(telemetry.pcie_generation, is_idle)
    return readings
