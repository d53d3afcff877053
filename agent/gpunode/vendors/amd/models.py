"""What a device ID or a graphics core's version says about a GPU."""

import re

from gpunode.model import PciDevice
from gpunode.util.root import Root

LIBDRM_IDS = "/usr/share/libdrm/amdgpu.ids"
PCI_IDS = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids")
ACCELERATOR_CLASS = 0x12
# These are Vega 20, Vega 10 and all later cards. An older card counts only if KFD lists it.
DISCRETE = (
    range(0x66A0, 0x66B0),
    range(0x6860, 0x6880),
    range(0x7300, 0x7600),
)

# These are the IDs that AMD's operator knows, by the name to use if the host's tables have none.
INSTINCTS = {
    "MI100": (0x738C, 0x738E),
    "MI210": (0x740F,),
    "MI250X": (0x7408,),
    "MI250X / MI250": (0x740C,),
    "MI300A": (0x74A0,),
    "MI300X": (0x74A1, 0x74A9),
    "MI308X": (0x74A2, 0x74A8),
    "MI325X": (0x74A5,),
    "MI350X": (0x75A0,),
    "MI355X": (0x75A3,),
    "MI350P": (0x75A8,),
}
INSTINCT_VFS = {
    "MI210 VF": (0x7410,),
    "MI300X VF": (0x74B5, 0x74BD),
    "MI308X VF": (0x74B6, 0x74BC),
    "MI325X VF": (0x74B9,),
    "MI350X VF": (0x75B0,),
    "MI355X VF": (0x75B3,),
    "MI350P VF": (0x75B8,),
}
RADEON_PROS = (
    0x7460,
    0x7448,
    0x7449,
    0x744A,
    0x744B,
    0x745E,
    0x73A1,
    0x73A2,
    0x73A3,
    0x73AB,
    0x7551,
)
RADEONS = (0x7550, 0x7590, 0x744C, 0x73AF, 0x73BF)
PHYSICAL = {*RADEON_PROS, *RADEONS, *(device_id for ids in INSTINCTS.values() for device_id in ids)}
VIRTUAL = {0x7461, 0x73AE, *(device_id for ids in INSTINCT_VFS.values() for device_id in ids)}
NAMES = {
    device_id: f"AMD Instinct {name}"
    for name, ids in (INSTINCTS | INSTINCT_VFS).items()
    for device_id in ids
}
# The driver's families are keyed by the start of the graphics core's version. The longest match
# wins.
FAMILIES = {
    "6": "SI",
    "7": "CI",
    "8": "VI",
    "9": "AI",
    "9.1": "RV",
    "9.2.2": "RV",
    "9.3": "RV",
    "10": "NV",
    "10.3.1": "VGH",
    "10.3.3": "YC",
    "10.3.6": "GC_10_3_6",
    "10.3.7": "GC_10_3_7",
    "11.0": "GC_11_0_0",
    "11.0.1": "GC_11_0_1",
    "11.0.4": "GC_11_0_1",
    "11.5": "GC_11_5_0",
    "12.0": "GC_12_0_0",
}


def is_discrete(gpu: PciDevice) -> bool:
    """Returns whether this is an accelerator or a recent card, and not an APU or an old card."""
    is_accelerator = gpu.class_code >> 16 == ACCELERATOR_CLASS
    return is_accelerator or any(gpu.device_id in ids for ids in DISCRETE)


def family(core_version: str) -> str | None:
    """Returns the driver's name for the family of a graphics core, such as `AI` for 9.4.3."""
    matching = [start for start in FAMILIES if f"{core_version}.".startswith(f"{start}.")]
    return FAMILIES[max(matching, key=len)] if matching else None


def product_name(root: Root, device_id: int, revision: int | None) -> str | None:
    """Returns a GPU's name from libdrm's table, our own table or pci.ids, in that order.

    AMD's labeller uses libdrm's names, and ours are the same as those.
    """
    if revision is not None:
        row = rf"^{device_id:04X},\s*{revision:02X},\s*(\S.*?)\s*$"
        if found := re.search(row, root.read(LIBDRM_IDS) or "", re.M | re.I):
            return found[1]
    if device_id in NAMES:
        return NAMES[device_id]
    table = next(filter(None, map(root.read, PCI_IDS)), "")
    of_amd = re.search(r"^1002 .*\n((?:[\t#].*\n?)*)", table, re.M)
    found = re.search(
        rf"^\t{device_id:04x} +(?:.*\[(.+)\]|(.+))", of_amd[1] if of_amd else "", re.M
    )
    return f"AMD {found[1] or found[2]}" if found else None
