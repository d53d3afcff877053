"""How well two GPUs talk to each other, on the scale of NVIDIA's plugin."""

from collections.abc import Sequence
from itertools import combinations

from gpunode.model import Gpu, PciDevice

PER_DIRECT_LINK = 100
ONE_SWITCH, SWITCHES, HOST_BRIDGE, NUMA_NODE, SYSTEM = 50, 40, 30, 20, 10


def affinities(gpus: Sequence[Gpu], devices: Sequence[PciDevice]) -> list[list[int]]:
    paths = {device.address: device.bridges for device in devices}
    scores = [[0] * len(gpus) for _ in gpus]
    for (i, one), (j, other) in combinations(enumerate(gpus), 2):
        here, there = one.pci_address or "", other.pci_address or ""
        score = _over_pci(paths.get(here, ()), paths.get(there, ()))
        score = score or (NUMA_NODE if one.numa_node == other.numa_node else SYSTEM)
        links = min(one.makeup.peers.get(there, 0), other.makeup.peers.get(here, 0))
        scores[i][j] = scores[j][i] = score + PER_DIRECT_LINK * links
    return scores


def _over_pci(one: Sequence[str], other: Sequence[str]) -> int:
    """Each is the bridges from a root port down. Zero if they meet only in the CPUs."""
    if not one or not other:
        return 0
    if one[0] == other[0]:
        return ONE_SWITCH if one[:-1] == other[:-1] else SWITCHES
    # The root ports of one host bridge share a bus.
    return HOST_BRIDGE if one[0].rpartition(":")[0] == other[0].rpartition(":")[0] else 0
