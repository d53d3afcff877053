"""The interface behind which all knowledge of one GPU vendor lives."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from gpunode.base.clock import Clock
from gpunode.model import Inventory, Problem


@dataclass(frozen=True)
class Services:
    """What the daemon lends to a source."""

    clock: Clock
    poll_interval: Callable[[], float]
    # Has `Vendor.prepare` run with the privileges that the daemon lacks. Returns what went wrong.
    request_preparation: Callable[[], Awaitable[Problem | None]]


class Vendor(Protocol):
    @property
    def unobserved(self) -> Inventory:
        """The inventory until the first observation is in."""

    def observe(self, services: Services) -> AsyncGenerator[Inventory, None]:
        """Yield what can be seen now, again and again. Never blocks the event loop."""

    def labels(self, inventory: Inventory) -> Mapping[str, str]:
        """The Node labels for an inventory. A pure function."""

    def prepare(self, dry_run: bool) -> Iterator[str]:
        """Load modules and create device nodes, yielding each change. Needs root."""
