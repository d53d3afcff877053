"""Turns one vendor's observations into its part of the snapshot."""

import contextlib
from dataclasses import replace

from gpunode.base.board import Board
from gpunode.base.errors import describe
from gpunode.base.latest import Latest
from gpunode.hardware.vendor import Services, Vendor
from gpunode.health.judge import blinded, judge
from gpunode.model import Inventory, Problem, Severity, Snapshot


class Tracker:
    def __init__(
        self, vendor: Vendor, services: Services, snapshots: Latest[Snapshot], board: Board
    ) -> None:
        self._vendor = vendor
        self._services = services
        self._snapshots = snapshots
        self._board = board
        self._inventory = vendor.unobserved

    async def run(self) -> None:
        try:
            async with contextlib.aclosing(self._vendor.observe(self._services)) as observations:
                async for observed in observations:
                    self._publish(observed)
        except Exception as error:
            seen = f"the GPUs are not being watched: {describe(error)}"
            problem = Problem("agent.unwatched", Severity.FAULT, seen, "gpunode keeps trying.")
            self._publish(blinded(self._inventory, problem))
            raise

    def _publish(self, observed: Inventory) -> None:
        judged = judge(self._inventory, observed)
        self._inventory = replace(judged, labels=self._vendor.labels(judged))
        inventories = tuple(
            self._inventory if each.vendor == judged.vendor else each
            for each in self._snapshots.value.inventories
        )
        self._snapshots.set(replace(self._snapshots.value, inventories=inventories))
        self._board.post(snapshot=self._snapshots.value)
