"""Queues hardware events, and counts each once however many channels report it."""

from collections import Counter
from dataclasses import dataclass, field, replace

from gpunode.model import HardwareEvent

# Two channels report the same event at most this far apart.
DUPLICATE_WINDOW_SECONDS = 5

# The GPU or switch, the code and the instance.
_Key = tuple[str | None, str, int | None]


@dataclass
class _Burst:
    """The reports of one code on one GPU that came close together, counted by channel."""

    last_at: float
    by_channel: Counter[str] = field(default_factory=Counter)


class EventDeduplicator:
    """A queue of hardware events that merges repeats. Like a list, it is false when empty.

    A channel is one way in which events arrive, such as NVML or the kernel's log. The number of
    events in a burst is the highest number that any one channel has reported.
    """

    def __init__(self) -> None:
        self._bursts: dict[tuple[str | None, str], _Burst] = {}
        self._queue: dict[_Key, HardwareEvent] = {}
        self._counts: Counter[_Key] = Counter()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, event: HardwareEvent, now: float) -> None:
        """Queues an event. A duplicate is not counted, but is queued for any detail that it has."""
        at = now - event.seconds_ago
        burst = self._bursts.get((event.gpu, event.code))
        if burst is None or abs(at - burst.last_at) > DUPLICATE_WINDOW_SECONDS:
            burst = self._bursts[event.gpu, event.code] = _Burst(at)
        counted = max(burst.by_channel.values(), default=0)
        burst.by_channel[event.channel] += event.count
        burst.last_at = at

        key = event.gpu or event.switch, event.code, event.instance
        self._counts[key] += max(burst.by_channel[event.channel] - counted, 0)
        # A repeat moves to the end of the queue, because a reset does not end a fault that was
        # reported again after it.
        first = self._queue.pop(key, event)
        reaches_peers = first.affects_peers or event.affects_peers
        self._queue[key] = replace(first if first.detail else event, affects_peers=reaches_peers)

    def take(self, now: float) -> list[HardwareEvent]:
        """Empties the queue and returns its events. A mere duplicate has a count of zero."""
        events = [replace(event, count=self._counts[key]) for key, event in self._queue.items()]
        self._queue, self._counts = {}, Counter()
        self._bursts = {
            key: burst
            for key, burst in self._bursts.items()
            if now - burst.last_at <= DUPLICATE_WINDOW_SECONDS
        }
        return events
