"""Finds each GPU's compute partitions, from KFD's topology and the DRM nodes in sysfs."""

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
    """One node of KFD's topology. A GPU that is not partitioned has one."""

    # AMD's plugin names the first partition by its GPU's address, and others by a platform device.
    id: str
    node: int
    device_nodes: Sequence[str]
    simd_count: int
    cu_count: int | None = None
    vram_bytes: int | None = None
    kfd_id: int | None = None
    # This is the gfx target as a number, such as 90402 for gfx942.
    target: int | None = None


@dataclass(frozen=True)
class Topology:
    """The partitions and XGMI peers of each GPU, by its PCI address."""

    # A GPU that KFD does not list has no partitions.
    partitions: dict[str, list[KfdPartition]]
    xgmi_peers: dict[str, list[str]]


def node_directory(root: Root, node: int) -> Directory:
    return Directory(root, f"{KFD}/topology/nodes/{node}")


def read_topology(root: Root, addresses: Sequence[str]) -> Topology:
    """Returns the topology of the GPUs at these addresses, which amdgpu must be bound to."""
    platform = filter(PLATFORM_DEVICE.fullmatch, Directory(root, PLATFORM).names())
    places = {address: f"{pci.DEVICES}/{address}" for address in addresses}
    places |= {name: f"{PLATFORM}/{name}" for name in platform}
    by_minor = {
        minor: (name, nodes)
        for name, path in places.items()
        for minor, nodes in _drm_nodes(Directory(root, f"{path}/drm"))
    }
    partitions: dict[str, list[KfdPartition]] = {address: [] for address in addresses}
    # Nothing links a platform device to its GPU, but the GPU's own node comes first in its PCI
    # slot.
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
    """Yields each render node's minor number, and the device nodes that go with it."""
    names = drm.names()
    cards = [f"{DRI}/{name}" for name in names if re.fullmatch(r"card[0-9]+", name)]
    for name in names:
        if render := re.fullmatch(r"renderD([0-9]{1,9})", name):
            yield int(render[1]), [*cards, f"{DRI}/{name}"]


def _partition(
    root: Root, name: str, node: int, device_nodes: Sequence[str], values: dict[str, int]
) -> KfdPartition:
    directory, simds_per_cu = node_directory(root, node), values.get("simd_per_cu")
    return KfdPartition(
        id=name,
        node=node,
        device_nodes=device_nodes,
        simd_count=values["simd_count"],
        cu_count=values["simd_count"] // simds_per_cu if simds_per_cu else None,
        vram_bytes=directory.properties("mem_banks/0/properties").get("size_in_bytes"),
        kfd_id=directory.number("gpu_id"),
        target=values.get("gfx_target_version"),
    )


def _xgmi_peers(root: Root, partitions: dict[str, list[KfdPartition]]) -> dict[str, list[str]]:
    """Returns the addresses of each GPU's XGMI peers.

    Only the first partition's links are read. The others have the same ones, and there may be
    thousands in all.
    """
    owners = {
        partition.node: address for address, of_gpu in partitions.items() for partition in of_gpu
    }
    peers: dict[str, list[str]] = {}
    for address, of_gpu in partitions.items():
        kinds = [
            node_directory(root, first.node) / name
            for first in of_gpu[:1]
            for name in ("io_links", "p2p_links")
        ]
        links = [(kind / str(link)).properties() for kind in kinds for link in kind.numbered()]
        ends = (owners.get(link.get("node_to", -1)) for link in links if link.get("type") == XGMI)
        peers[address] = sorted({end for end in ends if end and end != address})
    return peers
