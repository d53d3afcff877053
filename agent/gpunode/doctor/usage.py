"""How near the host is to running out of inotify and descriptors, and who holds them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator

from gpunode.base.root import Root
from gpunode.host import sysctl
from gpunode.host.processes import Process, processes
from gpunode.model import Finding, Link, Severity

NEAR = 0.8
TOP = 3
INOTIFY = "anon_inode:inotify"
WHY = 'At the limit, pods and services fail to start with "too many open files" or "no space".'


def examine(root: Root) -> Iterator[Finding]:
    # The inotify limits count for each real user.
    instances: defaultdict[int | None, Counter[Process]] = defaultdict(Counter)
    watches: defaultdict[int | None, Counter[Process]] = defaultdict(Counter)
    descriptors: Counter[Process] = Counter()
    for process in processes(root):
        files = process.open_files()
        descriptors[process] = len(files)
        for number in (number for number, target in files.items() if target == INOTIFY):
            user = process.real_uid
            instances[user][process] += 1
            watches[user][process] += process.read(f"fdinfo/{number}").count("inotify wd:")

    for name, key, held in (
        ("instances", sysctl.INOTIFY_INSTANCES, instances),
        ("watches", sysctl.INOTIFY_WATCHES, watches),
    ):
        limit = sysctl.live(root, key)
        for user, holders in held.items():
            if limit and holders.total() >= NEAR * limit:
                seen = f"user {user} holds {holders.total()} of {limit} ({key}): {_top(holders)}"
                fix = f"gpunode kernel configure --inotify-{name} {2 * limit}"
                yield Finding(
                    f"limits.inotify_{name}", Link.LIMITS, Severity.WARNING, seen, WHY, fix
                )
    yield from _examine_descriptors(root, descriptors)
    if root.is_real and os.geteuid():
        seen = "only root can see what other users' processes hold open"
        fix = "sudo gpunode doctor"
        yield Finding("limits.unseen", Link.LIMITS, Severity.UNCHECKED, seen, WHY, fix)


def _examine_descriptors(root: Root, held: Counter[Process]) -> Iterator[Finding]:
    counts = [int(word) for word in (root.read("/proc/sys/fs/file-nr") or "").split()]
    if counts and counts[0] >= NEAR * counts[-1]:
        seen = f"{counts[0]} of {counts[-1]} files are open ({sysctl.SYSTEM_FILES}): {_top(held)}"
        fix = f"sysctl {sysctl.SYSTEM_FILES}={2 * counts[-1]}"
        yield Finding("limits.system_files", Link.LIMITS, Severity.WARNING, seen, WHY, fix)

    crowded = [
        f"{_name(process)} holds {count} of {limits[0]}"
        for process, count in held.most_common()
        # A sandboxed process drops its limit below what it holds, and on purpose.
        if (limits := process.open_files_limits) and NEAR * limits[0] <= count <= limits[0] > 64
    ]
    if crowded:
        seen = f"near their limit of open files: {', '.join(crowded[:TOP])}"
        fix = "gpunode kernel configure --unit UNIT  # a container gets it at its next start"
        yield Finding("limits.open_files", Link.LIMITS, Severity.WARNING, seen, WHY, fix)


def _top(holders: Counter[Process]) -> str:
    return ", ".join(f"{_name(process)} {count}" for process, count in holders.most_common(TOP))


def _name(process: Process) -> str:
    return f"{process.name} (pid {process.pid})"
