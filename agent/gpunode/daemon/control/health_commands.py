"""The control socket's health commands: explain, events, quarantine, release, pause and resume."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpunode.daemon.control import health_views
from gpunode.daemon.control.client import MAX_PAUSE_SECONDS, MAX_REASON_LENGTH
from gpunode.daemon.control.server import ControlCommand
from gpunode.health import manual, messages
from gpunode.health.attribution import PodAttributor
from gpunode.health.ledger import GpuRecord
from gpunode.health.monitor import HealthMonitor
from gpunode.health.store import LedgerWriter
from gpunode.host.changes import Changes
from gpunode.model import Action, DriverState, Snapshot
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.tasks import first_of
from gpunode.util.text import printable, timestamp
from gpunode.util.watchable import Watchable

# How long a command waits for its effect. Together with the ledger's flush, this must fit within
# the control socket's deadline.
OUTCOME_TIMEOUT = 5
NOT_STORED = "The ledger is not on the disk yet, so a reboot would undo this: see `gpunode status`."


@dataclass(frozen=True)
class HealthQuery:
    """The arguments of `explain` and `events`."""

    gpu: str | None = None


@dataclass(frozen=True)
class HealthRequest:
    """The arguments of `quarantine`, `release`, `pause` and `resume`."""

    # None means every GPU.
    gpus: list[str] | None = None
    reason: str = ""
    seconds: float = 0
    dry_run: bool = False
    # If this is set, a pause or resume applies only while the pause in force has this reason. The
    # empty string stands for no pause. A command uses it to leave someone else's pause alone.
    if_paused_for: str | None = None


class HealthCommands:
    """Runs the health commands against the monitor, and returns their results as JSON values."""

    def __init__(
        self,
        monitor: HealthMonitor,
        snapshots: Watchable[Snapshot],
        writer: LedgerWriter,
        attributor: PodAttributor,
        clock: Clock,
    ) -> None:
        self._monitor = monitor
        self._snapshots = snapshots
        self._writer = writer
        self._attributor = attributor
        self._clock = clock
        # This counts the releases. After each, the sources retry the GPUs that do not answer.
        self.releases = Watchable(0)

    @property
    def commands(self) -> dict[str, ControlCommand]:
        return {
            "explain": ControlCommand(
                self._explain,
                is_read_only=True,
                request_type=HealthQuery,
                redact=health_views.public_explanation,
            ),
            "events": ControlCommand(
                self._events,
                is_read_only=True,
                request_type=HealthQuery,
                redact=health_views.public_history,
            ),
            "quarantine": ControlCommand(self._quarantine, request_type=HealthRequest),
            "release": ControlCommand(self._release, request_type=HealthRequest),
            "pause": ControlCommand(self._pause, request_type=HealthRequest),
            "resume": ControlCommand(self._resume, request_type=HealthRequest),
        }

    async def _explain(self, query: HealthQuery) -> object:
        pods = await self._attributor.pods()
        record = self._find(query.gpu or "")
        own_pods = None if pods is None else pods.get((record.key, None), [])
        return health_views.explain(
            record, self._snapshots.value, own_pods, self._monitor.context()
        )

    async def _events(self, query: HealthQuery) -> object:
        ledger = self._monitor.ledgers.value
        history = list(ledger.history)
        if query.gpu is not None:
            history = health_views.history_of(self._find(query.gpu), history)
        return [health_views.describe_event(event) for event in history]

    async def _quarantine(self, request: HealthRequest) -> object:
        reason, records = _reason(request), self._records(request)
        if unidentified := [record for record in records if record.id is None]:
            raise GpunodeError(
                f"the driver has not identified {messages.gpu_name(unidentified[0])}, so it is not "
                "advertised and cannot be quarantined"
            )
        changes = Changes(actions=[f"quarantine {messages.gpu_name(record)}" for record in records])
        if not request.dry_run:
            keys = {record.key for record in records}
            self._monitor.update_ledger(partial(manual.quarantine, keys, reason))
            changes.notes.append("Running pods keep their GPUs.")
        return await self._outcome(request, changes)

    async def _release(self, request: HealthRequest) -> object:
        reason, records = _reason(request), self._records(request)
        changes = Changes()
        if request.gpus is None:
            records += (slot for slot in self._monitor.ledgers.value.records if slot.id is None)
            skipped = [record for record in records if self._needs_explicit_release(record)]
            changes.warnings += (
                f"{messages.gpu_name(record)} is missing or needs replacing, so it is released "
                "only if you name it."
                for record in skipped
            )
            records = [record for record in records if record.faults and record not in skipped]
        changes.actions += map(_describe_release, records)
        if not request.dry_run:
            # This applies even without records, because a GPU that never answered has none.
            self.releases.set(self.releases.value + 1)
        if records and not request.dry_run:
            keys = {record.key for record in records}
            self._monitor.update_ledger(partial(manual.release, keys, reason))
            unpolled = await self._wait_for_polls({record.vendor for record in records})
            vendors = {record.key: record.vendor for record in records}
            for gpu in self._snapshots.value.gpus:
                if gpu.id in keys and gpu.fault:
                    changes.warnings.append(
                        f"GPU {gpu.index} has not been polled yet: see `gpunode status`."
                        if vendors[gpu.id] in unpolled
                        else f"GPU {gpu.index} stays withdrawn: {gpu.fault.seen}. {gpu.fault.fix}"
                    )
        return await self._outcome(request, changes)

    async def _pause(self, request: HealthRequest) -> object:
        reason, seconds = _reason(request), request.seconds
        if not 0 < seconds <= MAX_PAUSE_SECONDS:
            raise GpunodeError(f"a pause lasts at most {MAX_PAUSE_SECONDS // 3600} hours")
        if not self._pause_matches(request):
            return await self._outcome(request, Changes())
        until = timestamp(self._clock.wall_time() + seconds)
        changes = Changes(actions=[f"withdraw every GPU and close the driver, until {until}"])
        if not request.dry_run:
            self._monitor.update_ledger(partial(manual.pause, reason, seconds))
            if not await self._wait_for_drivers(lambda state: state is DriverState.PAUSED):
                changes.warnings.append("The agent has not closed the driver yet.")
        return await self._outcome(request, changes)

    async def _resume(self, request: HealthRequest) -> object:
        is_paused = self._monitor.ledgers.value.maintenance is not None and self._pause_matches(
            request
        )
        changes = Changes(actions=["watch the GPUs again"] if is_paused else [])
        if is_paused and not request.dry_run:
            reason = _reason(request) if request.reason else "an operator ended the pause"
            self._monitor.update_ledger(partial(manual.resume, reason))
            await self._wait_for_drivers(
                lambda state: state not in (DriverState.PAUSED, DriverState.STARTING)
            )
            gpus = self._snapshots.value.gpus
            healthy = sum(gpu.healthy for gpu in gpus)
            changes.notes.append(
                f"{healthy} of {len(gpus)} GPUs can take pods so far: see `gpunode status`."
            )
        return await self._outcome(request, changes)

    def _pause_matches(self, request: HealthRequest) -> bool:
        """Returns whether the request's `if_paused_for` condition is met."""
        maintenance = self._monitor.ledgers.value.maintenance
        return request.if_paused_for in (None, maintenance.reason if maintenance else "")

    def _needs_explicit_release(self, record: GpuRecord) -> bool:
        """Returns whether a release of all GPUs skips this one, as missing or to be replaced."""
        rules = map(self._monitor.context().rule_for, record.faults)
        needs_replacing = any(rule.withdraws and rule.action is Action.REPLACE for rule in rules)
        return needs_replacing or record.is_missing

    def _records(self, request: HealthRequest) -> list[GpuRecord]:
        ledger = self._monitor.ledgers.value
        if request.gpus is None:
            return [record for record in ledger.records if record.is_listed]
        found = (self._find(name) for name in request.gpus)
        return list({record.key: record for record in found}.values())

    def _find(self, name: str) -> GpuRecord:
        ledger = self._monitor.ledgers.value
        return manual.find_record(ledger, name, self._snapshots.value.first_vendor)

    async def _wait_for_polls(self, vendors: set[str]) -> set[str]:
        """Waits briefly for a poll of each vendor's GPUs. Returns the vendors that had none."""
        polls = self._monitor.poll_counts
        before = {name: count.value for name, count in polls.items() if name in vendors}
        if not self._monitor.ledgers.value.maintenance:
            self._monitor.request_poll()
            polled = asyncio.gather(*(polls[name].changed_from(n) for name, n in before.items()))
            await first_of(polled, self._clock.sleep(OUTCOME_TIMEOUT))
        return {name for name, count in before.items() if polls[name].value == count}

    async def _wait_for_drivers(self, condition: Callable[[DriverState], bool]) -> bool:
        """Waits briefly for every driver's state to meet the condition. Returns whether it did."""

        def is_met(snapshot: Snapshot) -> bool:
            return all(condition(inventory.driver.state) for inventory in snapshot.inventories)

        await first_of(self._snapshots.until(is_met), self._clock.sleep(OUTCOME_TIMEOUT))
        return is_met(self._snapshots.value)

    async def _outcome(self, request: HealthRequest, changes: Changes) -> dict[str, Any]:
        """Flushes the ledger if the command changed it, and returns the command's result."""
        if changes.actions and not request.dry_run and not await self._writer.flush():
            changes.warnings.append(NOT_STORED)
        return {"actions": changes.actions, "notes": changes.notes, "warnings": changes.warnings}


def _reason(request: HealthRequest) -> str:
    """Returns the request's reason on one printable line. Raises GpunodeError."""
    if not 0 < len(reason := " ".join(request.reason.split())) <= MAX_REASON_LENGTH:
        raise GpunodeError(f"give a reason of up to {MAX_REASON_LENGTH} characters")
    return printable(reason)


def _describe_release(record: GpuRecord) -> str:
    if record.is_missing:
        return f"stop expecting {messages.gpu_name(record)}"
    codes = ", ".join(dict.fromkeys(fault.code for fault in record.faults))
    return f"release {messages.gpu_name(record)}" + (f" from {codes}" if codes else "")
