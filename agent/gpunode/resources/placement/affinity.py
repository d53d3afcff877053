"""How well two GPUs talk to each other, on the scale of NVIDIA's plugin."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from gpunode.model import Gpu, PciDevice
from gpunode.resources.placement.grouping import Scores

PER_DIRECT_LINK = 100
ONE_SWITCH, SWITCHES, HOST_BRIDGE, NUMA_NODE, SYSTEM = 50, 40, 30, 20, 10


class Place(NamedTuple):
    address: str
    bridges: tuple[str, ...]
    numa_node: int | None
    # The number of direct links to each address.
    links: tuple[tuple[str, int], ...]


def affinities(gpus: Sequence[Gpu], devices: Sequence[PciDevice]) -> Scores:
    paths = {device.address: device.bridges for device in devices}
    places = (
        Place(address, paths.get(address, ()), gpu.numa_node, tuple(gpu.topology.peers.items()))
        for gpu in gpus
        for address in [gpu.pci_address or ""]
    )
    return remembered_scores(tuple(places))


@lru_cache(maxsize=64)
def remembered_scores(places: tuple[Place, ...]) -> Scores:
    scores = [[0] * len(places) for _ in places]
    links = [dict(each.links) for each in places]
    for (i, one), (j, other) in combinations(enumerate(places), 2):
        score = _over_pci(one.bridges, other.bridges)
        score = score or (NUMA_NODE if one.numa_node == other.numa_node else SYSTEM)
        direct = min(links[i].get(other.address, 0), links[j].get(one.address, 0))
        scores[i][j] = scores[j][i] = score + PER_DIRECT_LINK * direct
    return tuple(map(tuple, scores))


def _over_pci(one: Sequence[str], other: Sequence[str]) -> int:
    """Each is the bridges from a root port down. Zero if they meet only in the CPUs."""
    if not one or not other:
        return 0
    if one[0] == other[0]:
        return ONE_SWITCH if one[:-1] == other[:-1] else SWITCHES
    # The root ports of one host bridge share a bus.
    return HOST_BRIDGE if one[0].rpartition(":")[0] == other[0].rpartition(":")[0] else 0
