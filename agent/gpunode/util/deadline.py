"""A deadline that distinguishes a stuck process from one that a busy host does not schedule."""

import math
from collections.abc import Callable, Mapping

from gpunode.util.threads import ThreadState

CHECK_INTERVAL = 0.5
# A check that comes later than this shows that the caller was itself starved, throttled or frozen.
# Nothing is known of the rest of that time, so it is not counted.
MAX_COUNTED_INTERVAL = 1
# How long the agent waits for a starved process, on top of the deadline.
MAX_DELAY = 180

Threads = Mapping[int, ThreadState]


class Deadline:
    """Counts the time that some threads spend running or asleep, but not waiting for resources.

    The caller calls `check` every `interval` seconds until `has_passed`. Time spent waiting for a
    CPU or for memory is delay, which extends the deadline by up to `max_delay` seconds.
    """

    def __init__(
        self,
        seconds: float,
        max_delay: float,
        now: Callable[[], float],
        read_threads: Callable[[], Threads],
    ) -> None:
        self.delay = 0.0
        self._max_delay = max_delay
        self._now = now
        self._read_threads = read_threads
        # The threads are not read until the first check, so that a prompt answer costs nothing.
        self._threads: Threads | None = None
        self.restart(seconds)

    def restart(self, seconds: float, cpu_seconds: float = math.inf) -> None:
        """Starts the next step of the work. The delay so far still counts towards `max_delay`.

        In a step that is late, a thread that has used `cpu_seconds` is spinning and not starved.
        """
        self.seconds = seconds
        self.was_stopped = False
        self._max_cpu_seconds = cpu_seconds
        self._elapsed = self._used = 0.0
        self._cpu_seconds: dict[int, float] = {}
        self._checked_at = self._now()

    @property
    def interval(self) -> float:
        """How long to wait before the next check."""
        remaining = self.seconds - self._elapsed
        return remaining if 0 < remaining < CHECK_INTERVAL else CHECK_INTERVAL

    @property
    def has_passed(self) -> bool:
        is_late = self._elapsed >= self.seconds
        has_used_its_time = self._used >= self.seconds or self._is_spinning
        return is_late and (has_used_its_time or self.delay >= self._max_delay)

    @property
    def is_starved(self) -> bool:
        """Whether the threads had under half of their time, so that lateness proves nothing."""
        return self._used < self.seconds / 2 and not self._is_spinning

    @property
    def _is_spinning(self) -> bool:
        return max(self._cpu_seconds.values(), default=0) >= self._max_cpu_seconds

    def check(self) -> None:
        """Accounts for the time since the last check."""
        now, before, threads = self._now(), self._threads, self._read_threads()
        elapsed = min(now - self._checked_at, MAX_COUNTED_INTERVAL)
        self._checked_at, self._threads = now, threads
        delay = 0.0
        for tid, new in threads.items():
            self.was_stopped |= new.state in "Tt"
            if before is not None:
                old = before.get(tid, ThreadState())
                used = new.cpu_seconds - old.cpu_seconds
                self._cpu_seconds[tid] = self._cpu_seconds.get(tid, 0) + used
                # The longest delay of any thread counts for all of them, since that thread may hold
                # a lock such as Python's global one.
                delay = max(delay, min(elapsed, _delay(old, new, elapsed)))
        self.delay += delay
        self._elapsed += elapsed
        self._used += elapsed - delay


def _delay(old: ThreadState, new: ThreadState, elapsed: float) -> float:
    """Returns how much of `elapsed` a thread spent waiting for a CPU or for memory."""
    is_paging = new.awaits_memory or new.major_faults > old.major_faults
    # The kernel adds a wait to the run queue's total only once the wait is over.
    if is_paging or old.state == new.state == "R":
        return max(0, elapsed - (new.cpu_seconds - old.cpu_seconds))
    return max(0, new.run_queue_seconds - old.run_queue_seconds)
