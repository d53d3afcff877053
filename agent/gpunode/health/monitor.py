"""Holds the ledger, and turns each poll, event and order into the next snapshot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpunode.config.settings import Config
from gpunode.health import duplicates, operator, transitions
from gpunode.health.context import HealthContext
from gpunode.health.dedup import EventDeduplicator
from gpunode.health.ledger import Ledger
from gpunode.health.rules import Rules
from gpunode.health.snapshot import build_snapshot
from gpunode.health.writer import LedgerWriter
from gpunode.host.boot import boot_id
from gpunode.host.locks import command_changing_gpus
from gpunode.model import DriverState, HardwareEvent, Inventory, Snapshot, Withdrawal
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.text import printable
from gpunode.util.watchable import Watchable
from gpunode.vendors.interface import Vendor

# Events that change no verdict are counted together, at most this often.
BATCH_INTERVAL = 1
# While a GPU is on its way back, so that a long poll interval does not lengthen its hold.
EAGER_POLL_INTERVAL = 2
MAX_DETAIL_LENGTH = 200
# Far fewer than the kernel keeps, so that a restart finds the stored position in its log.
MAX_UNSTORED_MESSAGES = 500

Step = Callable[[Ledger, HealthContext], Ledger]


class HealthMonitor:
    def __init__(
        self,
        root: Root,
        vendors: Sequence[Vendor],
        configs: Watchable[Config],
        keeper: LedgerWriter,
        mark_excluded: Callable[[Inventory], Inventory],
        publish: Callable[[Snapshot], None],
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._vendors = {vendor.name: vendor for vendor in vendors}
        self._root = root
        self._configs = configs
        self._keeper = keeper
        self._mark_excluded = mark_excluded
        self._publish = publish
        self._statuses = statuses
        self._clock = clock
        self._config = configs.value.health
        self._rules = self._make_rules()
        self._inboxes = {name: EventDeduplicator() for name in self._vendors}
        self._has_mail = Watchable(False)
        self._unheard_from = set(self._vendors)

        self.observed = {
            name: replace(vendor.source.empty_inventory, pci_devices=vendor.source.pci_gpus() or ())
            for name, vendor in self._vendors.items()
        }
        context = self.context()
        self.ledgers = Watchable(transitions.start(keeper.open(context), boot_id(root), context))
        self.log_position = self.ledgers.value.log_position
        self.unstored_messages = 0
        # The latest snapshot, as it is before resources and labels are added.
        self.snapshot = Snapshot()
        self.polls = {name: Watchable(0) for name in self._vendors}
        self.poll_requests = Watchable(0)

    def context(self) -> HealthContext:
        if self._config != self._configs.value.health:
            self._config = self._configs.value.health
            self._rules = self._make_rules()
        resets = {name: vendor.source.reset_command for name, vendor in self._vendors.items()}
        return HealthContext(
            self._rules, self._config, resets, self._clock.now(), self._clock.wall_time()
        )

    def change(self, step: Step = lambda ledger, _context: ledger) -> None:
        """Events that wait come first. A step that fails still leaves a snapshot that is safe."""
        context, ledger = self.context(), self.ledgers.value
        try:
            ledger = self._with_events(ledger, context)
            ledger = step(ledger, context)
        finally:
            self._keeper.keep(ledger)
            self.ledgers.set(ledger)
            self._publish_snapshot(ledger, context)

    def observe(self, observed: Inventory) -> None:
        name, state = observed.vendor, observed.driver.state
        observed = duplicates.told_apart(observed, self.ledgers.value.records)
        observed = self._mark_excluded(observed)
        if state is not DriverState.READY:
            # The last known versions stay, so that labels do not flap with a passing failure.
            last = self.observed[name]
            observed = replace(
                observed, driver=replace(last.driver, state=state), traits=last.traits
            )
        is_still_absent = state is DriverState.NO_HARDWARE and observed == self.observed[name]
        self.observed[name] = observed
        if state is not DriverState.NO_HARDWARE or name in self._statuses.value.sources:
            self._statuses.set_source(name, state is DriverState.READY, self._clock.now())
        if state is not DriverState.STARTING:
            self._unheard_from.discard(name)
        if state in (DriverState.STARTING, DriverState.PAUSED) or self.ledgers.value.maintenance:
            self.change()
        elif not is_still_absent or any(r.vendor == name for r in self.ledgers.value.records):
            self.change(partial(transitions.apply_poll, observed))
        self.polls[name].set(self.polls[name].value + 1)

    def hear(self, by_vendor: Mapping[str, Sequence[HardwareEvent]]) -> None:
        context, is_urgent = self.context(), False
        for name, signals in by_vendor.items():
            for signal in signals:
                self._inboxes[name].add(signal, context.now)
                is_urgent = is_urgent or transitions.is_news(self.ledgers.value, signal, context)
        if is_urgent:
            self.change()
        elif any(self._inboxes.values()) and not self._has_mail.value:
            self._has_mail.set(True)

    def note_log_position(self) -> None:
        self.change(lambda ledger, _context: self._with_log_position(ledger))

    def request_poll(self) -> None:
        self.poll_requests.set(self.poll_requests.value + 1)

    def poll_interval(self) -> float:
        interval, context = self._configs.value.poll_interval_seconds, self.context()
        is_returning = any(
            entry.clean_since is not None
            and (rule.withdrawal is Withdrawal.WHILE_SEEN or rule.proves_reset)
            for record in self.ledgers.value.records
            for entry in record.entries
            for rule in [context.rule_for(entry)]
        )
        return min(interval, EAGER_POLL_INTERVAL) if is_returning else interval

    async def count_events(self) -> None:
        while await self._has_mail.until(bool):
            self._has_mail.set(False)
            self.change()
            await self._clock.sleep(BATCH_INTERVAL)

    async def follow_config(self) -> None:
        while True:
            config = self._configs.value
            self.change()
            await self._configs.changed_from(config)

    async def expire_maintenance(self) -> None:
        while True:
            await self.ledgers.until(lambda ledger: ledger.maintenance)
            await self._clock.sleep(BATCH_INTERVAL)
            maintenance = self.ledgers.value.maintenance
            is_over = maintenance and self._clock.now() >= maintenance.deadline
            if is_over and not command_changing_gpus(self._root):
                self.change(partial(operator.resume, "time ran out"))

    def _make_rules(self) -> Rules:
        of_vendors = (rule for vendor in self._vendors.values() for rule in vendor.source.rules)
        return Rules(of_vendors, self._config.rules)

    def _with_events(self, ledger: Ledger, context: HealthContext) -> Ledger:
        for name, inbox in self._inboxes.items():
            if signals := inbox.take(context.now):
                ledger = transitions.apply_events(
                    ledger, self.observed[name], map(_tidied, signals), context
                )
                ledger = self._with_log_position(ledger)
                self.request_poll()  # The driver may now ask for something.
        is_behind = self.unstored_messages >= MAX_UNSTORED_MESSAGES
        return self._with_log_position(ledger) if is_behind else ledger

    def _with_log_position(self, ledger: Ledger) -> Ledger:
        self.unstored_messages = 0
        return replace(ledger, log_position=self.log_position)

    def _publish_snapshot(self, ledger: Ledger, context: HealthContext) -> None:
        snapshot = build_snapshot(ledger, [*self.observed.values()], self._unheard_from, context)
        self.snapshot = replace(snapshot, ledger_problem=self._keeper.damage)
        self._publish(self.snapshot)


def _tidied(signal: HardwareEvent) -> HardwareEvent:
    process = signal.process and printable(signal.process)
    return replace(signal, detail=printable(signal.detail[:MAX_DETAIL_LENGTH]), process=process)
