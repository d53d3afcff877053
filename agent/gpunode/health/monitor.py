"""Holds the ledger, and turns each poll, hardware event and command into the next snapshot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpunode.config.settings import Config
from gpunode.health import duplicates, manual, updates
from gpunode.health.dedup import EventDeduplicator
from gpunode.health.ledger import Ledger
from gpunode.health.rules import HealthContext, Rules
from gpunode.health.snapshot import build_snapshot
from gpunode.health.store import LedgerWriter
from gpunode.host.boot import boot_id
from gpunode.host.locks import command_changing_gpus
from gpunode.model import DriverState, HardwareEvent, Inventory, Snapshot, Withdrawal
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.text import printable
from gpunode.util.watchable import Watchable
from gpunode.vendors.interface import Vendor

# Events that change no verdict are applied together, at most this often.
EVENT_BATCH_INTERVAL = 1
PAUSE_CHECK_INTERVAL = 1
# This applies while a GPU is recovering, so that a long poll interval does not add to its delay.
RECOVERY_POLL_INTERVAL = 2
MAX_DETAIL_LENGTH = 200
# This is far fewer than the kernel keeps, so that a restart finds the stored position in the log.
MAX_UNSTORED_MESSAGES = 500

# A pure function that returns the next ledger.
LedgerUpdate = Callable[[Ledger, HealthContext], Ledger]


class HealthMonitor:
    """The only writer of the ledger.

    The pollers call `report_poll` and `report_events`. Every change goes through `update_ledger`,
    which saves the ledger and then publishes a snapshot.
    """

    def __init__(
        self,
        root: Root,
        vendors: Sequence[Vendor],
        configs: Watchable[Config],
        writer: LedgerWriter,
        mark_excluded: Callable[[Inventory], Inventory],
        publish: Callable[[Snapshot], None],
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._sources = {vendor.name: vendor.source for vendor in vendors}
        self._root = root
        self._configs = configs
        self._writer = writer
        self._mark_excluded = mark_excluded
        self._publish = publish
        self._statuses = statuses
        self._clock = clock
        self._config = configs.value.health
        self._rules = self._make_rules()
        self._event_queues = {vendor: EventDeduplicator() for vendor in self._sources}
        self._has_queued_events = Watchable(False)
        self._unpolled_vendors = set(self._sources)

        # The latest inventory of each vendor, without verdicts.
        self.inventories = {
            vendor: replace(source.empty_inventory, pci_devices=source.pci_gpus() or ())
            for vendor, source in self._sources.items()
        }
        context, ledger = self.context(), writer.open()
        if writer.new_damage:
            ledger = updates.record_damage(ledger, writer.new_damage, context)
        self.ledgers = Watchable(updates.apply_start(ledger, boot_id(root), context))
        # The last kernel message that was read, and how far the ledger's position is behind it.
        self.log_position = self.ledgers.value.log_position
        self.unstored_messages = 0
        # The latest snapshot, before resources and labels are added to it.
        self.snapshot = Snapshot()
        self.poll_counts = {vendor: Watchable(0) for vendor in self._sources}
        self.poll_requests = Watchable(0)

    def report_poll(self, inventory: Inventory) -> None:
        """Applies the result of one poll of one vendor."""
        vendor, state, ledger = inventory.vendor, inventory.driver.state, self.ledgers.value
        inventory = self._mark_excluded(duplicates.with_distinct_ids(inventory, ledger.records))
        last = self.inventories[vendor]
        if state is not DriverState.READY:
            # The last known versions are kept, so that a transient failure does not change labels.
            driver = replace(last.driver, state=state)
            inventory = replace(inventory, driver=driver, traits=last.traits)
        is_still_absent = state is DriverState.NO_HARDWARE and inventory == last
        self.inventories[vendor] = inventory
        if state is not DriverState.NO_HARDWARE or vendor in self._statuses.value.sources:
            self._statuses.set_source(vendor, state is DriverState.READY, self._clock.now())
        if state is not DriverState.STARTING:
            self._unpolled_vendors.discard(vendor)
        if state in (DriverState.STARTING, DriverState.PAUSED) or ledger.maintenance:
            self.update_ledger()
        elif not is_still_absent or any(record.vendor == vendor for record in ledger.records):
            self.update_ledger(partial(updates.apply_poll, inventory))
        self.poll_counts[vendor].set(self.poll_counts[vendor].value + 1)

    def report_events(self, by_vendor: Mapping[str, Sequence[HardwareEvent]]) -> None:
        """Queues hardware events, and applies the queue at once if one may change a verdict."""
        context, ledger, is_urgent = self.context(), self.ledgers.value, False
        for vendor, events in by_vendor.items():
            for event in events:
                self._event_queues[vendor].add(event, context.now)
                is_urgent = is_urgent or updates.may_change_verdict(ledger, event, context)
        if is_urgent:
            self.update_ledger()
        elif any(self._event_queues.values()) and not self._has_queued_events.value:
            self._has_queued_events.set(True)

    def update_ledger(self, update: LedgerUpdate = lambda ledger, _context: ledger) -> None:
        """Applies the queued events and then the update, saves, and publishes a snapshot.

        The snapshot is published even if the update raises, so that it shows the latest faults.
        """
        context, ledger = self.context(), self.ledgers.value
        try:
            ledger = self._apply_queued_events(ledger, context)
            ledger = update(ledger, context)
        finally:
            self._writer.save(ledger)
            self.ledgers.set(ledger)
            inventories = [*self.inventories.values()]
            snapshot = build_snapshot(ledger, inventories, self._unpolled_vendors, context)
            self.snapshot = replace(snapshot, ledger_problem=self._writer.damage)
            self._publish(self.snapshot)

    def context(self) -> HealthContext:
        """Returns the current rules, settings and time."""
        if self._config != self._configs.value.health:
            self._config = self._configs.value.health
            self._rules = self._make_rules()
        resets = {vendor: source.reset_command for vendor, source in self._sources.items()}
        return HealthContext(
            self._rules, self._config, resets, self._clock.now(), self._clock.wall_time()
        )

    def record_log_position(self) -> None:
        """Puts the position in the kernel's log into the ledger, for the agent's next start."""
        self.update_ledger(lambda ledger, _context: self._with_log_position(ledger))

    def request_poll(self) -> None:
        """Makes every source poll without waiting for its interval."""
        self.poll_requests.set(self.poll_requests.value + 1)

    def poll_interval(self) -> float:
        """Returns the seconds until the next poll, which are fewer while a GPU is recovering."""
        interval, context = self._configs.value.poll_interval_seconds, self.context()
        is_recovering = any(
            fault.clean_since is not None
            and (rule.withdrawal is Withdrawal.WHILE_SEEN or rule.proves_reset)
            for record in self.ledgers.value.records
            for fault in record.faults
            for rule in [context.rule_for(fault)]
        )
        return min(interval, RECOVERY_POLL_INTERVAL) if is_recovering else interval

    async def apply_event_batches(self) -> None:
        """The task that applies, in batches, the queued events that change no verdict."""
        while await self._has_queued_events.until(bool):
            self._has_queued_events.set(False)
            self.update_ledger()
            await self._clock.sleep(EVENT_BATCH_INTERVAL)

    async def follow_config(self) -> None:
        """The task that publishes a new snapshot whenever the config changes."""
        while True:
            config = self._configs.value
            self.update_ledger()
            await self._configs.changed_from(config)

    async def expire_maintenance(self) -> None:
        """The task that ends a pause at its deadline, unless a command is changing the GPUs."""
        while True:
            await self.ledgers.until(lambda ledger: ledger.maintenance)
            await self._clock.sleep(PAUSE_CHECK_INTERVAL)
            maintenance = self.ledgers.value.maintenance
            has_expired = maintenance and self._clock.now() >= maintenance.deadline
            if has_expired and not command_changing_gpus(self._root):
                self.update_ledger(partial(manual.resume, "the pause expired"))

    def _make_rules(self) -> Rules:
        vendor_rules = (rule for source in self._sources.values() for rule in source.rules)
        return Rules(vendor_rules, self._config.rules)

    def _apply_queued_events(self, ledger: Ledger, context: HealthContext) -> Ledger:
        for vendor, queue in self._event_queues.items():
            if events := queue.take(context.now):
                ledger = updates.apply_events(
                    ledger, self.inventories[vendor], map(_sanitise, events), context
                )
                ledger = self._with_log_position(ledger)
                self.request_poll()  # After an event, the driver may ask for a reset or a reboot.
        is_behind = self.unstored_messages >= MAX_UNSTORED_MESSAGES
        return self._with_log_position(ledger) if is_behind else ledger

    def _with_log_position(self, ledger: Ledger) -> Ledger:
        self.unstored_messages = 0
        return replace(ledger, log_position=self.log_position)


def _sanitise(event: HardwareEvent) -> HardwareEvent:
    """Returns the event with its texts made short and printable."""
    process = event.process and printable(event.process)
    return replace(event, detail=printable(event.detail[:MAX_DETAIL_LENGTH]), process=process)
