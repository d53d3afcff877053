"""The report that AMD's worker sends to the agent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpunode.vendors.amd.topology import KfdPartition

FIRMWARE = "firmware."
# As a request's first word, this also has GPUs read on which an earlier read is still stuck.
RETRY = "retry"


@dataclass(frozen=True)
class Card:
    """What the worker read from one PCI function that amdgpu is bound to."""

    address: str
    partitions: Sequence[KfdPartition] = ()
    xgmi_peers: Sequence[str] = ()
    # These are names, versions and modes. Those that the GPU does not report are left out.
    texts: Mapping[str, str] = field(default_factory=dict)
    meters: Mapping[str, float] = field(default_factory=dict)
    partition_meters: Sequence[Mapping[str, float]] = ()
    probes: Mapping[str, str | None] = field(default_factory=dict)
    # This says why the card's files could not be read.
    failure: str | None = None


@dataclass(frozen=True)
class SysfsReport:
    """One reading of all the requested GPUs."""

    cards: Sequence[Card] = ()
    # These describe the driver and the host.
    texts: Mapping[str, str] = field(default_factory=dict)


def parse_report(data: dict[str, Any]) -> SysfsReport:
    """Returns the report that `dataclasses.asdict` turned into this data."""
    cards = [
        Card(
            **card | {"partitions": [KfdPartition(**partition) for partition in card["partitions"]]}
        )
        for card in data["cards"]
    ]
    return SysfsReport(cards, data["texts"])
