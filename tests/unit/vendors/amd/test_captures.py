"""Real captures give the values that their sources expect."""

import shutil

import pytest

from gpunode.resources.placement.preference import prefer
from gpunode.vendors.amd.labels import inventory_labels
from gpunode.vendors.amd.table import parse_table
from gpunode.vendors.amd.topology import read_topology
from helpers.amd_captures import KFD, around_card, around_topology, unpack
from helpers.hosts import amd_inventory, resource


class Captured:
    def __init__(self, host, spelling="amdgpu_xcp_"):
        root = around_topology(host, spelling)
        self.inventory = amd_inventory(root)
        self.partitions = read_topology(root, [gpu.id for gpu in self.inventory.gpus]).partitions
        self.ids = {
            partition.node: partition.id for own in self.partitions.values() for partition in own
        }
        self.labels = inventory_labels(self.inventory)

    def place(self, size, free=None, taken=(), required=()):
        """Returns the devices that placement chooses. All are given as KFD's node numbers."""
        available = [self.ids[node] for node in free or self.ids if node not in taken]
        offer = resource(self.inventory, "amd.com/gpu")
        chosen = prefer(offer, available, [self.ids[node] for node in required], size)
        return {node for node, device_id in self.ids.items() if device_id in chosen}


def span(first, last):
    return set(range(first, last + 1))


def test_mi210s_in_two_hives(tmp_path):
    host = Captured(unpack("kfd-mi210-xgmi-pcie", tmp_path))

    assert [host.ids[node][5:7] for node in range(2, 10)] == "63 43 03 26 e3 c3 83 a3".split()  # noqa: SIM905
    assert host.inventory.gpus[0].device_nodes == ("/dev/dri/card3", "/dev/dri/renderD130")
    assert sum(len(gpu.topology.peers) for gpu in host.inventory.gpus) == 24
    assert (host.labels["amd.com/gpu.cu-count"], host.labels["amd.com/gpu.family"]) == ("104", "AI")
    assert host.labels["feature.node.kubernetes.io/amd-gpu-mi210"] == "true"
    assert "amd.com/gpu.vram" not in host.labels
    # Upstream's tests break ties by invented IDs. Real addresses put node 4 first.
    assert host.place(1) == {4}
    assert host.place(3) < span(2, 5)
    assert host.place(5) > span(2, 5)
    assert host.place(3, free=span(4, 9)) < span(6, 9)


@pytest.mark.parametrize("spelling", ["amdgpu_xcp_", "amdgpu_xcp."])
def test_mi300xs_with_63_partitions(tmp_path, spelling):
    host = Captured(unpack("kfd-mi300x-cpx", tmp_path), spelling)

    assert [len(gpu.topology.slices) for gpu in host.inventory.gpus] == [8] * 7 + [7]
    assert (host.ids[2], host.ids[3]) == ("0000:05:00.0", f"{spelling}129")
    assert host.labels["beta.amd.com/gpu.cu-count.38"] == "63"
    assert host.labels["beta.amd.com/gpu.device-id.74a1"] == "8"
    for size in (1, 3, 5, 7):
        assert host.place(size) == span(58, 57 + size)
    assert host.place(8) == span(2, 9)
    assert host.place(4, taken=span(58, 60)) == span(61, 64)
    assert host.place(10, taken={2, 10, 18, 26, 58, 59}) == span(34, 41) | {60, 61}
    for required in ((), (34,)):
        assert host.place(3, free={18, 26, 34, 42, 50, 58}, required=required) == {34, 42, 50}


def test_mi308xs_in_two_pci_domains(tmp_path):
    host = Captured(unpack("kfd-mi308x-cpx", tmp_path))

    minors = {
        address[:7]: [int(partition.device_nodes[1][-3:]) for partition in own]
        for address, own in host.partitions.items()
    }
    slots = "0000:0a", "0000:80", "0000:a4", "0000:c8", "0001:0b", "0001:81", "0001:a5", "0001:c9"
    assert minors == {slot: [*range(128 + 8 * n, 132 + 8 * n)] for n, slot in enumerate(slots)}
    assert host.labels["beta.amd.com/gpu.vram.48G"] == "32"
    assert host.labels["amd.com/gpu.simd-count"] == "80"
    assert host.inventory.gpus[0].instance_meters[3]["gpu_used_vram"] == 2907979776 / 2**20


def test_an_mi25_under_an_old_kernel(tmp_path):
    capture = unpack("kfd-mi25", tmp_path)
    shutil.rmtree(capture / KFD / "nodes/2")

    host = Captured(capture)

    [gpu] = host.inventory.gpus
    assert (gpu.id, gpu.healthy, gpu.memory_bytes) == ("0000:19:00.0", True, 17163091968)
    wanted = {"vram": "16G", "simd-count": "256", "cu-count": "64", "device-id": "6860"}
    assert {name: host.labels[f"amd.com/gpu.{name}"] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("name", "device_id", "busy", "temperatures", "watts", "vram"),
    [
        ("rx580", "67df", 11, (44, None, None), 41.045, (536870912, 4294967296)),
        ("vega56", "687f", 0, (38, 38, 39), 8, (16613376, 8573157376)),
        ("rx6900xt", "73bf", 3, (56, 59, 54), 36, (668274688, 17163091968)),
        ("rx7600s", "7480", 0, (53, 54, 60), 1, (None, None)),
        ("rx7800xt", "747e", 2, (24, 31, 48), 32, (None, None)),
        ("rx7900xtx", "744c", 3, (53, 61, 68), 68, (None, None)),
        ("rx9070", "7550", 25, (48, 52, 72), 49, (None, None)),
        ("phoenix", "15bf", 0, (25, None, None), 3.103, (1272893440, 4294967296)),
        ("strixpoint", "150e", 3, (38, None, None), 9.087, (514580480, 536870912)),
    ],
)
def test_radeons_and_apus(tmp_path, name, device_id, busy, temperatures, watts, vram):
    families = {"phoenix": "GC_11_0_1", "strixpoint": "GC_11_5_0"}
    archive = unpack("apu-sysfs-kfd" if name in families else "radeon-sysfs", tmp_path)

    inventory = amd_inventory(around_card(archive / name, tmp_path / "host"))

    [gpu], found = inventory.gpus, inventory_labels(inventory)
    sensors = (f"gpu_{place}_temperature" for place in ("edge", "junction", "memory"))
    assert tuple(map(gpu.meters.get, sensors)) == temperatures
    assert (gpu.healthy, gpu.readings.utilization_percent) == (True, busy)
    assert gpu.meters["gpu_average_package_power"] == pytest.approx(watts)
    assert (gpu.readings.memory_used_bytes, gpu.memory_bytes) == vram
    assert found["amd.com/gpu.device-id"] == device_id
    assert not [meter for meter in gpu.meters if "hbm" in meter]
    if name == "rx9070":  # The link to the card's own bridge runs at 32 GT/s.
        assert gpu.meters["pcie_speed"] == 16
    if name in families:
        assert (found["amd.com/gpu.family"], found["amd.com/gpu.cu-count"]) == (
            families[name],
            "12",
        )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "mangohud-dgpu-v1.3",
            {"gfx": 64, "average_power": 33, "gfxclk": 2165, "uclk": 1000, "edge": 36},
        ),
        ("mangohud-apu-v2.2", {"gfx": 100, "apu_gfx_power": 6161, "gfxclk": 1040, "uclk": 687}),
        ("mangohud-apu-v2.2", {"apu_gfx": 8175, "apu_soc": 7100}),
        (
            "rx6900xt-v1.3",
            {"edge": 56, "hotspot": 59, "memory": 54, "average_power": 36, "hbm": None},
        ),
        ("rx7600s-v1.3", {"edge": 53, "hotspot": 54, "memory": 60, "energy": 0}),
        ("rx7800xt-v1.3", {"edge": 24, "average_power": 32, "gfx": 24}),
        ("rx9070-v1.3", {"edge": 48, "memory": 72, "uclk": 1124}),
        ("phoenix-v2.1", {"apu_gfx_power": 585, "gfxclk": None}),
        ("strixpoint-v3.0", {"apu_gfx_power": 1536}),
    ],
)
def test_captured_metrics_tables_give_the_expected_values(tmp_path, name, expected):
    table = parse_table((unpack("gpu-metrics", tmp_path) / f"{name}.bin").read_bytes())

    assert {field: table.board[field][0] for field in expected} == expected
