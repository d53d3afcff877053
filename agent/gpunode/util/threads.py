"""Reads the kernel scheduler's statistics for the threads of running processes.

These are processes that we started or wait for, so this reads the real /proc and not the one under
the replaceable root.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

CLOCK_TICKS = os.sysconf("SC_CLK_TCK")
# The kernel functions in which a thread sleeps until a page is read in or memory is reclaimed.
MEMORY_WAITS = re.compile(
    r"folio_wait|wait_on_page|_lock_page|_folio_lock|swap_read|over_high|reclaim_throttle"
    r"|throttle_direct_reclaim|congestion_wait"
)


@dataclass(frozen=True)
class ThreadState:
    """One thread at one moment. The counts are totals since it started."""

    # As in ps(1): R is running or runnable, S and D are asleep, and T is stopped.
    state: str = "R"
    cpu_seconds: float = 0
    run_queue_seconds: float = 0
    major_faults: int = 0
    awaits_memory: bool = False


def read_threads(pids: Iterable[int]) -> dict[int, ThreadState]:
    """Returns, by ID, the threads of these processes and their descendants, except the caller."""
    threads: dict[int, ThreadState] = {}
    unread = list(pids)
    while unread:
        for task in _tasks(unread.pop()):
            with contextlib.suppress(OSError):  # The thread has ended meanwhile.
                threads[int(task.name)] = _read_thread(task)
                unread += map(int, _read_optional(task / "children").split())
    threads.pop(threading.get_native_id(), None)
    return threads


def stat_fields(text: str) -> list[str]:
    """Returns the fields of a /proc/PID/stat file from the state on, which is the third.

    The process's name comes before them, and may itself contain spaces and brackets.
    """
    return text.rpartition(")")[2].split()


def run_queue_seconds(schedstat: str) -> float:
    """Returns how long a thread has waited for a CPU, from the text of its `schedstat` file."""
    return int(schedstat.split()[1]) / 1e9 if schedstat else 0


def _tasks(pid: int) -> list[Path]:
    try:
        return list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []


def _read_thread(task: Path) -> ThreadState:
    fields = stat_fields((task / "stat").read_bytes().decode(errors="replace"))
    return ThreadState(
        state=fields[0],
        cpu_seconds=(int(fields[11]) + int(fields[12])) / CLOCK_TICKS,
        run_queue_seconds=run_queue_seconds(_read_optional(task / "schedstat")),
        major_faults=int(fields[9]),
        awaits_memory=fields[0] == "D"
        and bool(MEMORY_WAITS.search(_read_optional(task / "wchan"))),
    )


def _read_optional(path: Path) -> str:
    """Returns the text of a file that some kernels lack, or an empty string."""
    try:
        return path.read_text()
    except OSError:
        return ""
