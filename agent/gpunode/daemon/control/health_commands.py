"""Answers the operator's questions about health, and carries out their orders."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpunode.daemon.control import health_views
from gpunode.daemon.control.client import MAX_PAUSE_SECONDS, MAX_REASON_LENGTH
from gpunode.daemon.control.server import Command
from gpunode.health import identity, messages, operator
from gpunode.health.attribution import PodAttributor
from gpunode.health.ledger import GpuRecord
from gpunode.health.monitor import HealthMonitor
from gpunode.health.rules import MISSING
from gpunode.health.writer import LedgerWriter
from gpunode.host.changes import Changes
from gpunode.model import Action, DriverState, Snapshot
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.tasks import first_of
from gpunode.util.text import printable, timestamp
from gpunode.util.watchable import Watchable

# For the outcome of an order. With the flush, within the control socket's deadline.
PATIENCE = 5
NOT_STORED = "The ledger is not on the disk yet, so a reboot would undo this: see `gpunode status`."


@dataclass(frozen=True)
class HealthQuery:
    gpu: str | None = None


@dataclass(frozen=True)
class HealthRequest:
    # None: all of them.
    gpus: list[str] | None = None
    reason: str = ""
    seconds: float = 0
    dry_run: bool = False
    # A pause or resume is carried out only if the pause in force has this reason, or with an
    # empty one, if there is no pause. So a command never replaces a pause that came in between.
    if_paused_for: str | None = None


class HealthCommands:
    def __init__(
        self,
        monitor: HealthMonitor,
        snapshots: Watchable[Snapshot],
        keeper: LedgerWriter,
        attribution: PodAttributor,
        clock: Clock,
    ) -> None:
        self._monitor = monitor
        self._snapshots = snapshots
        self._keeper = keeper
        self._attribution = attribution
        self._clock = clock
        self.releases = Watchable(0)

    @property
    def commands(self) -> dict[str, Command]:
        return {
            "explain": Command(
                self._explain,
                is_read_only=True,
                takes=HealthQuery,
                for_others=health_views.public_explanation,
            ),
            "events": Command(
                self._events,
                is_read_only=True,
                takes=HealthQuery,
                for_others=health_views.public_history,
            ),
            "quarantine": Command(self._quarantine, takes=HealthRequest),
            "release": Command(self._release, takes=HealthRequest),
            "pause": Command(self._pause, takes=HealthRequest),
            "resume": Command(self._resume, takes=HealthRequest),
        }

    async def _explain(self, question: HealthQuery) -> object:
        pods = await self._attribution.pods()
        monitor = self._monitor
        record = self._find(question.gpu or "")
        own_pods = None if pods is None else pods.get((record.key, None), [])
        return health_views.explain(record, self._snapshots.value, own_pods, monitor.context())

    async def _events(self, question: HealthQuery) -> object:
        ledger = self._monitor.ledgers.value
        history = list(ledger.history)
        if question.gpu is not None:
            history = health_views.history_of(self._find(question.gpu), history)
        return [health_views.describe_happening(event) for event in history]

    async def _quarantine(self, order: HealthRequest) -> object:
        reason, records = _reason(order), self._records(order)
        if unnamed := [record for record in records if record.id is None]:
            raise GpunodeError(
                f"the driver has not named {messages.name(unnamed[0])}, so it is not served"
            )
        changes = Changes(actions=[f"quarantine {messages.name(record)}" for record in records])
        if not order.dry_run:
            keys = {record.key for record in records}
            self._monitor.change(partial(operator.quarantine, keys, reason))
            changes.notes.append("Running pods keep their GPUs.")
        return await self._outcome(order, changes)

    async def _release(self, order: HealthRequest) -> object:
        reason, records = _reason(order), self._records(order)
        changes = Changes()
        if order.gpus is None:
            records += (each for each in self._monitor.ledgers.value.records if each.id is None)
            grave = [record for record in records if self._is_grave(record)]
            changes.warnings += (
                f"{messages.name(record)} is missing or due for replacement: name it to release it."
                for record in grave
            )
            records = [record for record in records if record.entries and record not in grave]
        changes.actions += map(_describe_release, records)
        if not order.dry_run:
            # Also with no records, since a GPU that never gave its name has none.
            self.releases.set(self.releases.value + 1)
        if records and not order.dry_run:
            keys = {record.key for record in records}
            self._monitor.change(partial(operator.release, keys, reason))
            late = await self._next_polls({record.vendor for record in records})
            vendors = {record.key: record.vendor for record in records}
            for gpu in self._snapshots.value.gpus:
                if gpu.id in keys and gpu.fault:
                    changes.warnings.append(
                        f"GPU {gpu.index} is still being tried: see `gpunode status`."
                        if vendors[gpu.id] in late
                        else f"GPU {gpu.index} stays withdrawn: {gpu.fault.seen}. {gpu.fault.fix}"
                    )
        return await self._outcome(order, changes)

    async def _pause(self, order: HealthRequest) -> object:
        reason, seconds = _reason(order), order.seconds
        if not 0 < seconds <= MAX_PAUSE_SECONDS:
            raise GpunodeError(f"a pause lasts at most {MAX_PAUSE_SECONDS // 3600} hours")
        if not self._applies(order):
            return await self._outcome(order, Changes())
        until = timestamp(self._clock.wall_time() + seconds)
        changes = Changes(actions=[f"withdraw every GPU and let go of the driver, until {until}"])
        if not order.dry_run:
            self._monitor.change(partial(operator.pause, reason, seconds))
            if not await self._until(lambda state: state is DriverState.PAUSED):
                changes.warnings.append("The agent has not let go of the driver yet.")
        return await self._outcome(order, changes)

    async def _resume(self, order: HealthRequest) -> object:
        is_paused = self._monitor.ledgers.value.maintenance is not None and self._applies(order)
        changes = Changes(actions=["watch the GPUs again"] if is_paused else [])
        if is_paused and not order.dry_run:
            reason = _reason(order) if order.reason else "an operator ended the pause"
            self._monitor.change(partial(operator.resume, reason))
            await self._until(lambda state: state not in (DriverState.PAUSED, DriverState.STARTING))
            gpus = self._snapshots.value.gpus
            fit = sum(gpu.healthy for gpu in gpus)
            changes.notes.append(
                f"{fit} of {len(gpus)} GPUs take pods so far: see `gpunode status`."
            )
        return await self._outcome(order, changes)

    def _applies(self, order: HealthRequest) -> bool:
        maintenance = self._monitor.ledgers.value.maintenance
        return order.if_paused_for in (None, maintenance.reason if maintenance else "")

    def _is_grave(self, record: GpuRecord) -> bool:
        rules = map(self._monitor.context().rule_for, record.entries)
        is_worn = any(rule.withdraws and rule.action is Action.REPLACE for rule in rules)
        return is_worn or record.suffers(MISSING)

    def _records(self, order: HealthRequest) -> list[GpuRecord]:
        ledger = self._monitor.ledgers.value
        if order.gpus is None:
            return list(filter(identity.is_listed, ledger.records))
        found = (self._find(name) for name in order.gpus)
        return list({record.key: record for record in found}.values())

    def _find(self, name: str) -> GpuRecord:
        monitor = self._monitor
        return operator.find(monitor.ledgers.value, name, self._snapshots.value.first_vendor)

    async def _next_polls(self, vendors: set[str]) -> set[str]:
        """Waits briefly for a poll of each vendor's GPUs. Returns the vendors that had none."""
        polls = self._monitor.polls
        before = {name: each.value for name, each in polls.items() if name in vendors}
        if not self._monitor.ledgers.value.maintenance:
            self._monitor.request_poll()
            polled = asyncio.gather(*(polls[name].changed_from(n) for name, n in before.items()))
            await first_of(polled, self._clock.sleep(PATIENCE))
        return {name for name, count in before.items() if polls[name].value == count}

    async def _until(self, condition: Callable[[DriverState], bool]) -> bool:
        def holds(snapshot: Snapshot) -> bool:
            return all(condition(each.driver.state) for each in snapshot.inventories)

        await first_of(self._snapshots.until(holds), self._clock.sleep(PATIENCE))
        return holds(self._snapshots.value)

    async def _outcome(self, order: HealthRequest, changes: Changes) -> dict[str, Any]:
        if changes.actions and not order.dry_run and not await self._keeper.flush():
            changes.warnings.append(NOT_STORED)
        return {"actions": changes.actions, "notes": changes.notes, "warnings": changes.warnings}


def _reason(order: HealthRequest) -> str:
    if not 0 < len(reason := " ".join(order.reason.split())) <= MAX_REASON_LENGTH:
        raise GpunodeError(f"give a reason of up to {MAX_REASON_LENGTH} characters")
    return printable(reason)


def _describe_release(record: GpuRecord) -> str:
    if record.suffers(MISSING):
        return f"stop expecting {messages.name(record)}"
    codes = ", ".join(dict.fromkeys(entry.code for entry in record.entries))
    return f"release {messages.name(record)}" + (f" from {codes}" if codes else "")
