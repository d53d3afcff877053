"""Turns the kernel log's PCIe errors (AER and DPC) into hardware events of the affected GPUs."""

import re
from collections.abc import Sequence

from gpunode.host.pci import ADDRESS
from gpunode.model import HardwareEvent, PciDevice

# Newer kernels say "Correctable" and "Uncorrectable" for "Corrected" and "Uncorrected".
ERROR = re.compile(
    rf"\S+ ({ADDRESS}): +(?:AER: +)?PCIe Bus Error: severity=(?:Correct|Uncorrect\w+ \((Fatal|Non))"
)
CODES = {"Fatal": "pcie.fatal", "Non": "pcie.nonfatal", None: "pcie.corrected"}
# Downstream Port Containment means that a port has disabled the PCIe link below it. The port may
# then log the error as well.
CONTAINMENT = re.compile(rf"\S+ ({ADDRESS}): +DPC: containment event")


def hardware_events(message: str, gpus: Sequence[PciDevice]) -> list[HardwareEvent]:
    """Returns an event for each GPU at or below the device that this log message names."""
    if error := ERROR.match(message):
        code, channel = CODES[error[2]], "log"
    elif error := CONTAINMENT.match(message):
        code, channel = "pcie.fatal", "log text"
    else:
        return []
    affected = [gpu for gpu in gpus if error[1] in (gpu.address, *gpu.bridges)]
    # A card's other functions, such as its audio and USB controllers, share the GPU's link.
    affected = affected or [gpu for gpu in gpus if _slot(gpu.address) == _slot(error[1])]
    return [
        HardwareEvent(code, gpu.address, channel, message)
        for gpu in affected
        if not gpu.is_passed_through
    ]


def _slot(address: str) -> str:
    return address.rpartition(".")[0]
