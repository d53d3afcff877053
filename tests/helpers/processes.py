"""Acts as another user, and measures a process and its descendants."""

import contextlib
import os
import re
import sys
from pathlib import Path

NOBODY = 65534
# A command that ps(1) shows as defunct, while another of its threads keeps its files open.
WITHOUT_MAIN_THREAD = [
    sys.executable,
    "-c",
    "import ctypes, threading, time; "
    "threading.Thread(target=time.sleep, args=[120]).start(); "
    "ctypes.CDLL(None).pthread_exit(None)",
]


@contextlib.contextmanager
def as_nobody():
    os.setegid(NOBODY)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def is_zombie(pid):
    return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()


def children(pid):
    stats = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            stats.append(path.read_text())
    return [
        int(stat.split()[0]) for stat in stats if int(stat.rpartition(")")[2].split()[1]) == pid
    ]


def family(pid):
    """Returns the pid and those of all its descendants."""
    return [pid, *(descendant for child in children(pid) for descendant in family(child))]


def mebibytes(pids, kind="Pss"):
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(rf"^{kind}: +(\d+)", text, re.M)[1]) for text in texts) / 1024


def cpu_seconds(pids):
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9
