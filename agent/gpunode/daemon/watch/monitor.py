"""Holds the ledger, and turns each poll, event and order into the next snapshot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.base.text import printable
from gpunode.config.settings import Config
from gpunode.daemon.machine import Machine
from gpunode.daemon.watch.keeper import Keeper
from gpunode.health import book, duplicates, orders
from gpunode.health.context import Context
from gpunode.health.inbox import Inbox
from gpunode.health.ledger import Ledger
from gpunode.health.rules import ALLOCATE_FAILED, Rules
from gpunode.health.verdicts import conclude
from gpunode.host.boot import boot_id
from gpunode.host.locks import command_changing_gpus
from gpunode.model import DriverState, Inventory, Signal, Snapshot, Withdrawal
from gpunode.pools.selection import ignore_excluded_cards

# Events that change no verdict are counted together, at most this often.
BATCH_INTERVAL = 1
# While a GPU is on its way back, so that a long poll interval does not lengthen its hold.
EAGER_POLL_INTERVAL = 2
MAX_DETAIL_LENGTH = 200
# Far fewer than the kernel keeps, so that a restart finds the stored position in its log.
MAX_UNSTORED_MESSAGES = 500

Step = Callable[[Ledger, Context], Ledger]


class Monitor:
    def __init__(
        self,
        machine: Machine,
        configs: Latest[Config],
        keeper: Keeper,
        complete: Callable[[Snapshot], Snapshot],
        board: Board,
        clock: Clock,
    ) -> None:
        self._vendors = {vendor.unobserved.vendor: vendor for vendor in machine.vendors}
        self._simulated = machine.simulated
        self._root = machine.root
        self._configs = configs
        self._keeper = keeper
        self._complete = complete
        self._board = board
        self._clock = clock
        self._config = configs.value.health
        self._rules = self._make_rules()
        self._inboxes = {name: Inbox() for name in self._vendors}
        self._has_mail = Latest(False)
        self._unheard_from = set(self._vendors)

        self.observed = {
            name: replace(vendor.unobserved, pci_devices=vendor.pci_gpus() or ())
            for name, vendor in self._vendors.items()
        }
        context = self.context()
        self.ledgers = Latest(book.start(keeper.open(context), boot_id(machine.root), context))
        self.log_position = self.ledgers.value.log_position
        self.unstored_messages = 0
        self.snapshots = Latest(Snapshot())
        self.polls = {name: Latest(0) for name in self._vendors}
        self.nudges = Latest(0)
        self.change()

    def context(self) -> Context:
        if self._config != self._configs.value.health:
            self._config = self._configs.value.health
            self._rules = self._make_rules()
        resets = {name: vendor.reset_command for name, vendor in self._vendors.items()}
        return Context(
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
            self._publish(ledger, context)

    def observe(self, observed: Inventory) -> None:
        name, state = observed.vendor, observed.driver.state
        observed = duplicates.told_apart(observed, self.ledgers.value.records)
        config = self._configs.value
        serving = config.profiles.get(self.snapshots.value.profile or "", config.serving)
        observed = ignore_excluded_cards(observed, serving.pools)
        if state is not DriverState.READY:
            # The last known versions stay, so that labels do not flap with a passing failure.
            last = self.observed[name]
            observed = replace(
                observed, driver=replace(last.driver, state=state), traits=last.traits
            )
        is_still_absent = state is DriverState.NO_HARDWARE and observed == self.observed[name]
        self.observed[name] = observed
        if state is not DriverState.NO_HARDWARE or name in self._board.value.sources:
            self._board.note_source(name, state is DriverState.READY, self._clock.now())
        if state is not DriverState.STARTING:
            self._unheard_from.discard(name)
        if state in (DriverState.STARTING, DriverState.PAUSED) or self.ledgers.value.maintenance:
            self.change()
        elif not is_still_absent or any(r.vendor == name for r in self.ledgers.value.records):
            self.change(partial(book.observe, observed))
        self.polls[name].set(self.polls[name].value + 1)

    def hear(self, by_vendor: Mapping[str, Sequence[Signal]]) -> None:
        context, is_urgent = self.context(), False
        for name, signals in by_vendor.items():
            for signal in signals:
                self._inboxes[name].add(signal, context.now)
                is_urgent = is_urgent or book.is_news(self.ledgers.value, signal, context)
        if is_urgent:
            self.change()
        elif any(self._inboxes.values()) and not self._has_mail.value:
            self._has_mail.set(True)

    def note_log_position(self) -> None:
        self.change(lambda ledger, _context: self._with_log_position(ledger))

    def admission_failed(self, resource: str, cause: str) -> None:
        if offer := self.snapshots.value.resources.get(resource):
            gpu_ids = dict.fromkeys(unit.gpu_id for unit in offer.units)
            signals = [Signal(ALLOCATE_FAILED, each, "plugin", cause) for each in gpu_ids]
            self.hear({offer.inventory.vendor: signals})

    def nudge(self) -> None:
        self.nudges.set(self.nudges.value + 1)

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
                self.change(partial(orders.resume, "time ran out"))

    def _make_rules(self) -> Rules:
        of_vendors = (rule for vendor in self._vendors.values() for rule in vendor.rules)
        return Rules(of_vendors, self._config.rules)

    def _with_events(self, ledger: Ledger, context: Context) -> Ledger:
        for name, inbox in self._inboxes.items():
            if signals := inbox.take(context.now):
                ledger = book.hear(ledger, self.observed[name], map(_tidied, signals), context)
                ledger = self._with_log_position(ledger)
                self.nudge()  # The driver may now ask for something.
        is_behind = self.unstored_messages >= MAX_UNSTORED_MESSAGES
        return self._with_log_position(ledger) if is_behind else ledger

    def _with_log_position(self, ledger: Ledger) -> Ledger:
        self.unstored_messages = 0
        return replace(ledger, log_position=self.log_position)

    def _publish(self, ledger: Ledger, context: Context) -> None:
        snapshot = conclude(ledger, [*self.observed.values()], self._unheard_from, context)
        snapshot = replace(snapshot, simulated=self._simulated, doubt=self._keeper.damage)
        self.snapshots.set(self._complete(snapshot))
        self._board.post(snapshot=self.snapshots.value)


def _tidied(signal: Signal) -> Signal:
    process = signal.process and printable(signal.process)
    return replace(signal, detail=printable(signal.detail[:MAX_DETAIL_LENGTH]), process=process)
