"""Which of NVIDIA's two kernel modules, and which driver branches, can run a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from gpunode.model import PciDevice
from gpunode.util.text import version_key


class Flavour(str, Enum):
    """NVIDIA's two kernel modules."""

    OPEN = "open"
    PROPRIETARY = "proprietary"


@dataclass(frozen=True)
class Generation:
    """A range of GPU architectures, and the modules and driver branches that can run it.

    None means that there is no restriction.
    """

    name: str
    only_flavour: Flavour | None = None
    last_branch: int | None = None
    first_branch: int | None = None


KEPLER = Generation("Kepler or older", Flavour.PROPRIETARY, 470)
# This is the PCI class of a card with display outputs. A compute-only card is a 3D controller.
VGA_CLASS = 0x0300
# Each generation is listed with its first PCI device ID, since NVIDIA assigns them in order.
GENERATIONS = (
    (0x2900, Generation("Blackwell or newer", Flavour.OPEN, first_branch=570)),
    (0x1E00, Generation("Turing to Hopper")),
    (0x1340, Generation("Maxwell to Volta", Flavour.PROPRIETARY, 580)),
    (0x0000, KEPLER),
)
# The open module calls these "self-hosted" Hopper.
GRACE_HOPPER_IDS = range(0x2340, 0x2380)
# The open module calls these, GB200 and GB300, "self-hosted" Blackwell.
GRACE_BLACKWELL_IDS = frozenset((*range(0x2940, 0x2980), 0x31A1, *range(0x31C0, 0x3200)))


def generation(gpu: PciDevice) -> Generation:
    if gpu.device_id is None:
        return Generation("unknown")
    if gpu.device_id in GRACE_HOPPER_IDS:
        return Generation("Grace Hopper", Flavour.OPEN, first_branch=535)
    return next(candidate for first_id, candidate in GENERATIONS if gpu.device_id >= first_id)


def is_console(gpu: PciDevice, gpus: Sequence[PciDevice]) -> bool:
    """Returns whether this is an old card that is only there for the display, beside newer GPUs.

    A Kepler card counts whatever its class, since its last driver is too old for today's CUDA.
    """
    own = generation(gpu)
    last_branches = (generation(card).last_branch for card in gpus if not card.is_passed_through)
    has_newer = any((last or math.inf) > (own.last_branch or math.inf) for last in last_branches)
    return has_newer and (gpu.class_code >> 8 == VGA_CLASS or own is KEPLER)


def is_too_old(gpu: PciDevice, flavour: Flavour | None, version: str | None) -> bool:
    """Returns whether the GPU is too old for the module of this flavour and version."""
    last = generation(gpu).last_branch
    return bool(last and (flavour is Flavour.OPEN or version_key(version or "")[:1] > (last,)))


def with_consoles_marked(
    gpus: Sequence[PciDevice], flavour: Flavour | None, version: str | None
) -> tuple[PciDevice, ...]:
    """Returns the GPUs, with `is_ignored` set on each console card that this module ignores."""
    return tuple(
        replace(gpu, is_ignored=True)
        if not gpu.is_passed_through and is_console(gpu, gpus) and is_too_old(gpu, flavour, version)
        else gpu
        for gpu in gpus
    )
