"""Events that await the ledger. Each counts once, however many channels tell of it."""

from collections import Counter
from dataclasses import dataclass, field, replace

from gpunode.model import HardwareEvent

# Two tellings of one event are no further apart than this.
ECHO_SECONDS = 5

# The GPU or switch, the code and the instance.
_Key = tuple[str | None, str, int | None]


@dataclass
class _Burst:
    last_at: float
    by_channel: Counter[str] = field(default_factory=Counter)


class EventDeduplicator:
    def __init__(self) -> None:
        self._bursts: dict[tuple[str | None, str], _Burst] = {}
        self._waiting: dict[_Key, HardwareEvent] = {}
        self._counts: Counter[_Key] = Counter()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, signal: HardwareEvent, now: float) -> None:
        """An echo adds nothing to the count, and is kept for what else it may say."""
        at = now - signal.seconds_ago
        burst = self._bursts.get((signal.gpu, signal.code))
        if burst is None or abs(at - burst.last_at) > ECHO_SECONDS:
            burst = self._bursts[signal.gpu, signal.code] = _Burst(at)
        counted = max(burst.by_channel.values(), default=0)
        burst.by_channel[signal.channel] += signal.count
        burst.last_at = at

        key = signal.gpu or signal.switch, signal.code, signal.instance
        self._counts[key] += max(burst.by_channel[signal.channel] - counted, 0)
        # In the order of their latest telling, since a fault that follows a reset outlasts it.
        first = self._waiting.pop(key, signal)
        reaches_peers = first.reaches_peers or signal.reaches_peers
        self._waiting[key] = replace(first if first.detail else signal, reaches_peers=reaches_peers)

    def take(self, now: float) -> list[HardwareEvent]:
        signals = [replace(each, count=self._counts[key]) for key, each in self._waiting.items()]
        self._waiting, self._counts = {}, Counter()
        recent = self._bursts.items()
        self._bursts = {key: each for key, each in recent if now - each.last_at <= ECHO_SECONDS}
        return signals
