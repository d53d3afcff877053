"""Finding GPUs and their slots in sysfs."""

import pytest

from gpunode.host.pci import feature_labels, find_gpus, slot_width
from gpunode.model import PciDevice
from gpunode.util.root import Root


def add_device(root, address, driver=None, **attributes):
    directory = root / "sys/bus/pci/devices" / address
    directory.mkdir(parents=True)
    for name, value in attributes.items():
        (directory / name.rstrip("_")).write_text(f"{value}\n")
    if driver:
        (directory / "driver").symlink_to(f"../../drivers/{driver}")


def test_only_the_vendors_display_controllers_are_gpus(root):
    gpu = {"vendor": "0x10de", "class_": "0x030200", "device": "0x2330"}
    add_device(root, "0000:18:00.0", "nvidia", numa_node=1, sriov_totalvfs=32, **gpu)
    add_device(root, "0000:18:00.1", vendor="0x10de", class_="0x040300")
    add_device(root, "0000:05:00.0", vendor="0x10de", class_="0x068000")
    add_device(root, "0000:03:00.0", vendor="0x1a03", class_="0x030000")
    add_device(
        root, "10000:01:00.0", vendor="0x10de", class_="0x030000", numa_node=-1, device="junk"
    )
    add_device(root, "0000:ff:00.0")

    assert find_gpus(Root(root), 0x10DE) == (
        PciDevice("0000:18:00.0", 0x10DE, 0x2330, 0x030200, 1, "nvidia", sriov_capable=True),
        PciDevice("10000:01:00.0", 0x10DE, None, 0x030000),
    )


def test_no_sysfs_is_not_the_same_as_no_gpu(root):
    assert find_gpus(Root(root), 0x10DE) is None
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    assert find_gpus(Root(root), 0x10DE) == ()


def test_feature_labels_are_given_with_and_without_the_class():
    assert feature_labels([PciDevice("0000:01:00.0", 0x10DE, 1, 0x030000)]) == {
        "feature.node.kubernetes.io/pci-0300_10de.present": "true",
        "feature.node.kubernetes.io/pci-10de.present": "true",
    }


@pytest.mark.parametrize(
    ("port", "width"),
    [
        ({"vendor": "0x8086", "max_link_width": 8}, 8),
        ({"vendor": "0x8086", "max_link_width": 255}, None),
        ({"vendor": "0x1b36", "max_link_width": 32}, None),
        ({}, None),
    ],
    ids=["real", "unknown", "emulated", "on the root bus"],
)
def test_a_slots_width_is_that_of_the_physical_port_above_the_device(root, port, width):
    device = root / "sys/devices/pci0000:17/0000:17:01.0/0000:18:00.0"
    device.mkdir(parents=True)
    (device / "max_link_width").write_text("16\n")
    for name, value in port.items():
        (device.parent / name).write_text(f"{value}\n")
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    (root / "sys/bus/pci/devices" / device.name).symlink_to(device)

    assert slot_width(Root(root), device.name) == width
