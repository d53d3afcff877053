"""PCIe errors in the kernel log, as events of each GPU that they reach."""

import re
from collections.abc import Sequence

from gpunode.host.pci import ADDRESS
from gpunode.model import HardwareEvent, PciDevice

# Newer kernels say "Correctable" and "Uncorrectable" for "Corrected" and "Uncorrected".
ERROR = re.compile(
    rf"\S+ ({ADDRESS}): +(?:AER: +)?PCIe Bus Error: severity=(?:Correct|Uncorrect\w+ \((Fatal|Non))"
)
CODES = {"Fatal": "pcie.fatal", "Non": "pcie.nonfatal", None: "pcie.corrected"}
# The port has cut the link below it. It may go on to log the error too.
CONTAINMENT = re.compile(rf"\S+ ({ADDRESS}): +DPC: containment event")


def signals(message: str, gpus: Sequence[PciDevice]) -> list[HardwareEvent]:
    if error := ERROR.match(message):
        code, channel = CODES[error[2]], "log"
    elif error := CONTAINMENT.match(message):
        code, channel = "pcie.fatal", "log text"
    else:
        return []
    reached = [gpu for gpu in gpus if error[1] in (gpu.address, *gpu.bridges)]
    # A card's other functions, such as its audio and USB controllers, share the GPU's link.
    reached = reached or [gpu for gpu in gpus if _slot(gpu.address) == _slot(error[1])]
    return [
        HardwareEvent(code, gpu.address, channel, message)
        for gpu in reached
        if not gpu.is_passed_through
    ]


def _slot(address: str) -> str:
    return address.rpartition(".")[0]
