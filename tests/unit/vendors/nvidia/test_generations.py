import pytest

from gpunode.model import PciDevice
from gpunode.vendors.nvidia.generations import Flavour, generation

KEPLER = (Flavour.PROPRIETARY, None, 470)
MAXWELL_TO_VOLTA = (Flavour.PROPRIETARY, None, 580)
ANY = (None, None, None)
GRACE_HOPPER = (Flavour.OPEN, 535, None)
BLACKWELL = (Flavour.OPEN, 570, None)


# The first and last ID of each generation in pci.ids.
@pytest.mark.parametrize(
    ("device_id", "demands"),
    [
        (0x130B, KEPLER),
        (0x1340, MAXWELL_TO_VOLTA),
        (0x1DF6, MAXWELL_TO_VOLTA),
        (0x1E02, ANY),
        (0x233D, ANY),
        (0x2342, GRACE_HOPPER),
        (0x2345, GRACE_HOPPER),
        (0x237F, GRACE_HOPPER),
        (0x23B0, ANY),
        (0x28F8, ANY),
        (0x2900, BLACKWELL),
        (0x3340, BLACKWELL),
        (None, ANY),
    ],
)
def test_each_generation_has_its_flavour_and_branches(device_id, demands):
    found = generation(PciDevice("0000:01:00.0", 0x10DE, device_id, 0x030200))
    assert (found.only_flavour, found.first_branch, found.last_branch) == demands
