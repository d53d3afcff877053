"""Checks how near the host is to its limits on inotify and open files, and who uses the most."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator

from gpunode.host import sysctl
from gpunode.host.processes import Process, processes
from gpunode.model import Headroom, Problem, Severity, problem_ids
from gpunode.util.root import Root

WARNING_SHARE = 0.8
TOP = 3
INOTIFY = "anon_inode:inotify"
INOTIFY_LIMITS = {"instances": sysctl.INOTIFY_INSTANCES, "watches": sysctl.INOTIFY_WATCHES}
INOTIFY_IDS = {
    "instances": problem_ids.LIMITS_INOTIFY_INSTANCES,
    "watches": problem_ids.LIMITS_INOTIFY_WATCHES,
}
WHY = 'At the limit, pods and services fail to start with "too many open files" or "no space".'


class LimitUsage:
    """The file descriptors, inotify instances and inotify watches of every process."""

    def __init__(self, root: Root) -> None:
        self.descriptors: Counter[Process] = Counter()
        # This is keyed by the limit's name and then by real UID, since inotify's limits are per
        # user.
        self.inotify: dict[str, defaultdict[int | None, Counter[Process]]] = {
            name: defaultdict(Counter) for name in INOTIFY_LIMITS
        }
        for process in processes(root):
            files = process.open_files()
            self.descriptors[process] = len(files)
            for number in (number for number, target in files.items() if target == INOTIFY):
                user, watches = process.real_uid, process.read(f"fdinfo/{number}")
                self.inotify["instances"][user][process] += 1
                self.inotify["watches"][user][process] += watches.count("inotify wd:")


def headroom(root: Root) -> Iterator[Headroom]:
    """Yields the highest use of each limit, for the metrics."""
    usage = LimitUsage(root)
    for name, key in INOTIFY_LIMITS.items():
        if limit := sysctl.live(root, key):
            most = max(
                (counts_by_process.total() for counts_by_process in usage.inotify[name].values()),
                default=0,
            )
            yield Headroom(f"inotify_{name}", most, limit)
    if counts := _system_files(root):
        yield Headroom("system_files", counts[0], counts[-1])
    if shares := _with_limits(usage.descriptors):
        _, count, limit = max(shares, key=lambda share: share[1] / share[2])
        yield Headroom("process_files", count, limit)


def examine(root: Root) -> Iterator[Problem]:
    """Yields a warning for each limit that is nearly used up."""
    usage = LimitUsage(root)
    for name, key in INOTIFY_LIMITS.items():
        limit = sysctl.live(root, key)
        for user, consumers in usage.inotify[name].items():
            if limit and (used := consumers.total()) >= WARNING_SHARE * limit:
                seen = f"user {user} holds {used} of {limit} ({key}): {_top(consumers)}"
                fix = f"gpunode kernel configure --inotify-{name} {2 * limit}"
                yield Problem(INOTIFY_IDS[name], Severity.WARNING, seen, fix, why=WHY)
    yield from _examine_descriptors(root, usage.descriptors)
    if root.is_real and os.geteuid():
        seen = "only root can see what other users' processes have open"
        fix = "sudo gpunode doctor"
        yield Problem(problem_ids.LIMITS_UNSEEN, Severity.UNCHECKED, seen, fix, why=WHY)


def _examine_descriptors(root: Root, open_files: Counter[Process]) -> Iterator[Problem]:
    counts = _system_files(root)
    if counts and counts[0] >= WARNING_SHARE * counts[-1]:
        seen = f"{counts[0]} of {counts[-1]} files are open ({sysctl.SYSTEM_FILES})"
        seen += f": {_top(open_files)}"
        fix = f"sysctl {sysctl.SYSTEM_FILES}={2 * counts[-1]}"
        yield Problem(problem_ids.LIMITS_SYSTEM_FILES, Severity.WARNING, seen, fix, why=WHY)

    crowded = [
        f"{_name(process)} holds {count} of {limit}"
        for process, count, limit in _with_limits(open_files)
        if count >= WARNING_SHARE * limit
    ]
    if crowded:
        seen = f"near their limit of open files: {', '.join(crowded[:TOP])}"
        fix = "gpunode kernel configure --unit UNIT  # a container gets it at its next start"
        yield Problem(problem_ids.LIMITS_OPEN_FILES, Severity.WARNING, seen, fix, why=WHY)


def _system_files(root: Root) -> list[int]:
    """Returns the fields of fs.file-nr, which start with the open files and end with the limit."""
    return [int(word) for word in (root.read("/proc/sys/fs/file-nr") or "").split()]


def _with_limits(open_files: Counter[Process]) -> list[tuple[Process, int, int]]:
    """Returns each process with its number of open files and its soft limit."""
    # A sandboxed process lowers its limit on purpose, even below what it has open, so it is
    # skipped.
    return [
        (process, count, limits[0])
        for process, count in open_files.most_common()
        if (limits := process.open_files_limits) and count <= limits[0] > 64
    ]


def _top(consumers: Counter[Process]) -> str:
    return ", ".join(f"{_name(process)} {count}" for process, count in consumers.most_common(TOP))


def _name(process: Process) -> str:
    return f"{process.name} (pid {process.pid})"
