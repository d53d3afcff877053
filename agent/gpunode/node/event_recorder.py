"""Sends the Events, within a budget that no storm can raise."""

from collections.abc import Sequence
from functools import partial

from gpunode.config.settings import Config, NodeConfig
from gpunode.model import HistoryEvent, Problem, Severity, Status, problem_ids
from gpunode.node.events import Event, events_of
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

BURST = 32
SECONDS_PER_EVENT = 5
# What a storm of routine events leaves untouched, for the fault that may follow.
RESERVE = 16
# A count that has only gone up is sent no more often than this.
REPEAT_INTERVAL = 60
RETRY_INTERVAL = 30


class EventRecorder:
    def __init__(
        self, root: Root, configs: Watchable[Config], statuses: StatusStore, clock: Clock
    ) -> None:
        self._root = root
        self._configs = configs
        self._statuses = statuses
        self._clock = clock
        self._sent: dict[str, tuple[Event, float]] = {}
        self._budget: float = BURST
        self._budget_at = clock.now()

    async def run(self) -> None:
        while True:
            # The publisher finds out when the Node can be reached, and says why it cannot.
            if not self._statuses.value.node.labels_published:
                self._statuses.set_problems("events")
            history = (
                await self._statuses.until(lambda s: s.node.labels_published)
            ).snapshot.history
            unsent = self._unsent(history)
            if due := self._afford([event for event in unsent if self._is_due(event)]):
                await self._send(due)
                continue
            waits = [self._statuses.until(partial(_has_other_history, history))]
            await first_of(*waits, *([self._clock.sleep(SECONDS_PER_EVENT)] if unsent else []))

    def _unsent(self, history: Sequence[HistoryEvent]) -> list[Event]:
        events = events_of(history, self._clock.wall_time())
        keys, now = {event.key for event in events}, self._clock.now()
        self._sent = {
            key: (event, at)
            for key, (event, at) in self._sent.items()
            if key in keys or now - at < REPEAT_INTERVAL
        }
        return [
            each for each in events if each.key not in self._sent or self._sent[each.key][0] != each
        ]

    def _is_due(self, event: Event) -> bool:
        if event.key not in self._sent:
            return True
        sent, at = self._sent[event.key]
        is_new_fault = (
            event.latest.number != sent.latest.number and not event.latest.kind.is_routine
        )
        return is_new_fault or self._clock.now() - at >= REPEAT_INTERVAL

    def _afford(self, events: Sequence[Event]) -> list[Event]:
        now = self._clock.now()
        self._budget = min(BURST, self._budget + (now - self._budget_at) / SECONDS_PER_EVENT)
        self._budget_at = now
        afforded = []
        for event in events:
            if self._budget >= 1 + (RESERVE if event.latest.kind.is_routine else 0):
                self._budget -= 1
                afforded.append(event)
        return afforded

    async def _send(self, events: Sequence[Event]) -> None:
        try:
            await in_thread(partial(_record, self._root, self._configs.value.node, events))
        except GpunodeError as error:
            seen = f"Events are not published: {error}"
            fix = "`gpunode events` shows them, and gpunode keeps trying."
            self._statuses.set_problems(
                "events", Problem(problem_ids.NODE_EVENTS_FAILED, Severity.WARNING, seen, fix)
            )
            await self._clock.sleep(max(RETRY_INTERVAL, getattr(error, "retry_after", 0)))
        else:
            self._statuses.set_problems("events")
            self._sent |= {event.key: (event, self._clock.now()) for event in events}


def _has_other_history(history: Sequence[HistoryEvent], status: Status) -> bool:
    return status.snapshot.history != history or not status.node.labels_published


def _record(root: Root, config: NodeConfig, events: Sequence[Event]) -> None:
    from gpunode.k8s.client import open_node  # httpx is slow to import.

    with open_node(root, config) as api:
        for event in events:
            api.record_event(event.manifest(api.name))
