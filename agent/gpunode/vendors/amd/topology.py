"""Which compute partitions each GPU has, by KFD's topology and the DRM nodes in sysfs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpunode.host import pci
from gpunode.util.root import Root
from gpunode.vendors.amd.kernel import DRI
from gpunode.vendors.amd.sysfs import Directory

KFD = "/sys/class/kfd/kfd"
PLATFORM = "/sys/devices/platform"
PLATFORM_DEVICE = re.compile(r"amdgpu_xcp[_.][0-9]+")
XGMI = 11


@dataclass(frozen=True)
class KfdPartition:
    """One of KFD's nodes. A GPU that is not divided has one."""

    # The name that AMD's plugin gives it: its GPU's address for the first, or a platform device.
    id: str
    node: int
    device_nodes: Sequence[str]
    simd_count: int
    cu_count: int | None = None
    vram_bytes: int | None = None
    kfd_id: int | None = None
    # As 90402 for gfx942.
    target: int | None = None


@dataclass(frozen=True)
class Topology:
    # By a GPU's address. One that KFD does not list has none.
    partitions: dict[str, list[KfdPartition]]
    xgmi_peers: dict[str, list[str]]


def node_directory(root: Root, node: int) -> Directory:
    return Directory(root, f"{KFD}/topology/nodes/{node}")


def read_topology(root: Root, addresses: Sequence[str]) -> Topology:
    """`addresses` are those of the PCI functions that amdgpu holds."""
    platform = filter(PLATFORM_DEVICE.fullmatch, Directory(root, PLATFORM).names())
    places = {address: f"{pci.DEVICES}/{address}" for address in addresses}
    places |= {name: f"{PLATFORM}/{name}" for name in platform}
    by_minor = {
        minor: (name, nodes)
        for name, path in places.items()
        for minor, nodes in _drm_nodes(Directory(root, f"{path}/drm"))
    }
    partitions: dict[str, list[KfdPartition]] = {address: [] for address in addresses}
    # A platform device has no link to its GPU, whose own node comes first among those of its slot.
    latest_in_slot: dict[tuple[int, int], str] = {}
    for node in Directory(root, f"{KFD}/topology/nodes").numbered():
        values = node_directory(root, node).properties()
        if not values.get("simd_count") or values.get("drm_render_minor") not in by_minor:
            continue
        name, device_nodes = by_minor[values["drm_render_minor"]]
        slot = values.get("domain", 0), values.get("location_id", 0) >> 3
        if name in partitions:
            latest_in_slot[slot] = name
        if parent := latest_in_slot.get(slot):
            partitions[parent].append(_partition(root, name, node, device_nodes, values))
    return Topology(partitions, _xgmi_peers(root, partitions))


def _drm_nodes(drm: Directory) -> Iterator[tuple[int, list[str]]]:
    """The render node's minor number, and the nodes that go with it."""
    names = drm.names()
    cards = [f"{DRI}/{name}" for name in names if re.fullmatch(r"card[0-9]+", name)]
    for name in names:
        if render := re.fullmatch(r"renderD([0-9]{1,9})", name):
            yield int(render[1]), [*cards, f"{DRI}/{name}"]


def _partition(
    root: Root, name: str, node: int, device_nodes: Sequence[str], values: dict[str, int]
) -> KfdPartition:
    directory, per_unit = node_directory(root, node), values.get("simd_per_cu")
    return KfdPartition(
        id=name,
        node=node,
        device_nodes=device_nodes,
        simd_count=values["simd_count"],
        cu_count=values["simd_count"] // per_unit if per_unit else None,
        vram_bytes=directory.properties("mem_banks/0/properties").get("size_in_bytes"),
        kfd_id=directory.number("gpu_id"),
        target=values.get("gfx_target_version"),
    )


def _xgmi_peers(root: Root, partitions: dict[str, list[KfdPartition]]) -> dict[str, list[str]]:
    """A GPU's first partition has the same links as its others, and there may be thousands."""
    owners = {each.node: address for address, own in partitions.items() for each in own}
    peers: dict[str, list[str]] = {}
    for address, own in partitions.items():
        kinds = [
            node_directory(root, p.node) / k for p in own[:1] for k in ("io_links", "p2p_links")
        ]
        links = [(kind / str(link)).properties() for kind in kinds for link in kind.numbered()]
        ends = (owners.get(each.get("node_to", -1)) for each in links if each.get("type") == XGMI)
        peers[address] = sorted({end for end in ends if end and end != address})
    return peers
