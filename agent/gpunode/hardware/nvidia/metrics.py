"""Readings under dcgm-exporter's names, units and labels."""

from gpunode.hardware.nvidia.report import Identity, Telemetry
from gpunode.model import Sample

MIB = 1024 * 1024


def samples(
    index: int, identity: Identity, telemetry: Telemetry, driver_version: str | None
) -> tuple[Sample, ...]:
    """An unsupported value gives no sample, never a zero."""
    labels = {
        "gpu": str(index),
        "UUID": identity.uuid,
        "pci_bus_id": identity.pci_address.upper().zfill(16) if identity.pci_address else "",
        # The index, as dcgm-exporter has it, even where the device node has another number.
        "device": f"nvidia{index}",
        "modelName": identity.name or "",
        "DCGM_FI_DRIVER_VERSION": driver_version or "",
    }
    milliwatts = telemetry.power_milliwatts
    gauges = [
        ("SM_CLOCK", "Multiprocessor clock, MHz.", telemetry.sm_clock_mhz),
        ("MEM_CLOCK", "Memory clock, MHz.", telemetry.memory_clock_mhz),
        ("GPU_TEMP", "Die temperature, degrees Celsius.", telemetry.temperature_celsius),
        ("POWER_USAGE", "Board power, watts.", None if milliwatts is None else milliwatts / 1000),
        ("GPU_UTIL", "Time with a kernel running, percent.", telemetry.gpu_utilization_percent),
        ("MEM_COPY_UTIL", "Time with memory busy, percent.", telemetry.memory_utilization_percent),
        ("FB_FREE", "Free memory, MiB.", _mib(telemetry.memory_free_bytes)),
        ("FB_USED", "Used memory, MiB.", _mib(telemetry.memory_used_bytes)),
        ("FB_RESERVED", "Memory kept by the driver, MiB.", _mib(telemetry.memory_reserved_bytes)),
    ]
    return tuple(
        Sample(f"DCGM_FI_DEV_{name}", help_text, labels, value)
        for name, help_text, value in gauges
        if value is not None
    )


def _mib(size: int | None) -> int | None:
    return None if size is None else size // MIB
