"""Sends the Node's Events to the API server, at a rate that a storm of events cannot raise."""

from collections.abc import Sequence
from functools import partial

from gpunode.config.settings import Config, NodeConfig
from gpunode.model import HistoryEvent, Problem, Severity, Status, problem_ids
from gpunode.node.events import NodeEvent, events_of
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

# The rate limit is a token bucket of this size, which gains a token every SECONDS_PER_EVENT.
BURST = 32
SECONDS_PER_EVENT = 5
# Routine events may not use the last of these tokens, which are kept for a fault that may follow.
RESERVE = 16
# An Event of which only the count has changed is sent at most this often.
REPEAT_INTERVAL = 60
RETRY_INTERVAL = 30


class EventRecorder:
    """Sends each new or changed Event, and retries those that fail."""

    def __init__(
        self, root: Root, configs: Watchable[Config], statuses: StatusStore, clock: Clock
    ) -> None:
        self._root = root
        self._configs = configs
        self._statuses = statuses
        self._clock = clock
        self._sent: dict[str, tuple[NodeEvent, float]] = {}
        self._tokens: float = BURST
        self._refilled_at = clock.now()

    async def run(self) -> None:
        while True:
            # The publisher finds out whether the Node is reachable, and reports it if it is not.
            if not self._statuses.value.node.labels_published:
                self._statuses.set_problems("events")
            history = (
                await self._statuses.until(lambda status: status.node.labels_published)
            ).snapshot.history
            unsent = self._unsent(history)
            if due := self._take_tokens([event for event in unsent if self._is_due(event)]):
                await self._send(due)
                continue
            waits = [self._statuses.until(partial(_has_other_history, history))]
            await first_of(*waits, *([self._clock.sleep(SECONDS_PER_EVENT)] if unsent else []))

    def _unsent(self, history: Sequence[HistoryEvent]) -> list[NodeEvent]:
        """Returns the Events that are new, or have changed since they were last sent."""
        events = events_of(history, self._clock.wall_time())
        keys, now = {event.key for event in events}, self._clock.now()
        self._sent = {
            key: (event, sent_at)
            for key, (event, sent_at) in self._sent.items()
            if key in keys or now - sent_at < REPEAT_INTERVAL
        }
        return [
            event
            for event in events
            if event.key not in self._sent or self._sent[event.key][0] != event
        ]

    def _is_due(self, event: NodeEvent) -> bool:
        if event.key not in self._sent:
            return True
        sent, sent_at = self._sent[event.key]
        is_new_fault = (
            event.latest.number != sent.latest.number and not event.latest.kind.is_routine
        )
        return is_new_fault or self._clock.now() - sent_at >= REPEAT_INTERVAL

    def _take_tokens(self, events: Sequence[NodeEvent]) -> list[NodeEvent]:
        """Returns the Events that the rate limit allows now, and takes a token for each."""
        now = self._clock.now()
        self._tokens = min(BURST, self._tokens + (now - self._refilled_at) / SECONDS_PER_EVENT)
        self._refilled_at = now
        allowed = []
        for event in events:
            if self._tokens >= 1 + (RESERVE if event.latest.kind.is_routine else 0):
                self._tokens -= 1
                allowed.append(event)
        return allowed

    async def _send(self, events: Sequence[NodeEvent]) -> None:
        try:
            await in_thread(partial(_record, self._root, self._configs.value.node, events))
        except GpunodeError as error:
            seen = f"Events are not published: {error}"
            fix = "gpunode keeps trying. Until it succeeds, read them with `gpunode events`."
            self._statuses.set_problems(
                "events", Problem(problem_ids.NODE_EVENTS_FAILED, Severity.WARNING, seen, fix)
            )
            await self._clock.sleep(max(RETRY_INTERVAL, getattr(error, "retry_after", 0)))
        else:
            self._statuses.set_problems("events")
            self._sent |= {event.key: (event, self._clock.now()) for event in events}


def _has_other_history(history: Sequence[HistoryEvent], status: Status) -> bool:
    return status.snapshot.history != history or not status.node.labels_published


def _record(root: Root, config: NodeConfig, events: Sequence[NodeEvent]) -> None:
    from gpunode.k8s.client import open_node  # httpx is slow to import.

    with open_node(root, config) as api:
        for event in events:
            api.record_event(event.manifest(api.name))
