"""Which of NVIDIA's two kernel modules, and which driver branches, can run a GPU."""

from dataclasses import dataclass
from enum import Enum

from gpunode.model import PciDevice


class Flavour(str, Enum):
    OPEN = "open"
    PROPRIETARY = "proprietary"


@dataclass(frozen=True)
class Generation:
    name: str
    only_flavour: Flavour | None = None
    last_branch: int | None = None
    first_branch: int | None = None


# Each generation's first PCI device ID. NVIDIA hands them out in order.
GENERATIONS = (
    (0x2900, Generation("Blackwell or newer", Flavour.OPEN, first_branch=570)),
    (0x1E00, Generation("Turing to Hopper")),
    (0x1340, Generation("Maxwell to Volta", Flavour.PROPRIETARY, 580)),
    (0x0000, Generation("Kepler or older", Flavour.PROPRIETARY, 470)),
)
# What the open module calls "self-hosted" Hopper.
GRACE_HOPPER_IDS = range(0x2340, 0x2380)
# Its "self-hosted" Blackwell: GB200 and GB300.
GRACE_BLACKWELL_IDS = frozenset((*range(0x2940, 0x2980), 0x31A1, *range(0x31C0, 0x3200)))


def generation(gpu: PciDevice) -> Generation:
    if gpu.device_id is None:
        return Generation("unknown")
    if gpu.device_id in GRACE_HOPPER_IDS:
        return Generation("Grace Hopper", Flavour.OPEN, first_branch=535)
    return next(each for first_id, each in GENERATIONS if gpu.device_id >= first_id)
