"""Scores how well each pair of GPUs is connected, from their PCI paths and direct links.

The scores apply to every vendor. Their values are those of NVIDIA's device plugin, so that a
migrated host locations pods as it did before.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from gpunode.model import Gpu, PciDevice
from gpunode.resources.placement.grouping import Scores

# The score for each direct link between two GPUs, such as an NVLink or an xGMI link.
PER_DIRECT_LINK = 100
# The score for the nearest thing that two GPUs have in common on PCI Express.
ONE_SWITCH, SWITCHES, HOST_BRIDGE, NUMA_NODE, SYSTEM = 50, 40, 30, 20, 10


class Location(NamedTuple):
    """Where a GPU is in the host's topology."""

    address: str
    bridges: tuple[str, ...]
    numa_node: int | None
    # The number of direct links to each address.
    links: tuple[tuple[str, int], ...]


def affinities(gpus: Sequence[Gpu], devices: Sequence[PciDevice]) -> Scores:
    """Returns the table of scores, in which entry [i][j] is for `gpus[i]` and `gpus[j]`."""
    paths = {device.address: device.bridges for device in devices}
    locations = (
        Location(address, paths.get(address, ()), gpu.numa_node, tuple(gpu.topology.peers.items()))
        for gpu in gpus
        for address in [gpu.pci_address or ""]
    )
    return cached_scores(tuple(locations))


@lru_cache(maxsize=64)
def cached_scores(locations: tuple[Location, ...]) -> Scores:
    scores = [[0] * len(locations) for _ in locations]
    links = [dict(location.links) for location in locations]
    for (i, first), (j, second) in combinations(enumerate(locations), 2):
        score = _over_pci(first.bridges, second.bridges)
        score = score or (NUMA_NODE if first.numa_node == second.numa_node else SYSTEM)
        direct = min(links[i].get(second.address, 0), links[j].get(first.address, 0))
        scores[i][j] = scores[j][i] = score + PER_DIRECT_LINK * direct
    return tuple(map(tuple, scores))


def _over_pci(first: Sequence[str], second: Sequence[str]) -> int:
    """Scores two paths of bridges from a root port down. Zero if they meet only in the CPUs."""
    if not first or not second:
        return 0
    if first[0] == second[0]:
        return ONE_SWITCH if first[:-1] == second[:-1] else SWITCHES
    # The root ports of one host bridge share a bus.
    return HOST_BRIDGE if first[0].rpartition(":")[0] == second[0].rpartition(":")[0] else 0
