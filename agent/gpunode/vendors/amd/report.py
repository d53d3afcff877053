"""What the worker tells the agent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpunode.vendors.amd.topology import KfdPartition

FIRMWARE = "firmware."
# As a question's first word: also read the GPUs on which an earlier read is still stuck.
RETRY = "retry"


@dataclass(frozen=True)
class Card:
    """One PCI function that amdgpu holds."""

    address: str
    partitions: Sequence[KfdPartition] = ()
    xgmi_peers: Sequence[str] = ()
    # Names, versions and modes. What the GPU does not say is left out.
    texts: Mapping[str, str] = field(default_factory=dict)
    meters: Mapping[str, float] = field(default_factory=dict)
    partition_meters: Sequence[Mapping[str, float]] = ()
    probes: Mapping[str, str | None] = field(default_factory=dict)
    # Why its files could not be read.
    failure: str | None = None


@dataclass(frozen=True)
class Report:
    cards: Sequence[Card] = ()
    # Of the driver and the host.
    texts: Mapping[str, str] = field(default_factory=dict)


def parse_report(data: dict[str, Any]) -> Report:
    """The inverse of `dataclasses.asdict`."""
    cards = [
        Card(**card | {"partitions": [KfdPartition(**each) for each in card["partitions"]]})
        for card in data["cards"]
    ]
    return Report(cards, data["texts"])
