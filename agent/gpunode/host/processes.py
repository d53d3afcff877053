"""Reads the host's processes and their open files from /proc."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpunode.util.root import Root
from gpunode.util.text import listed, printable
from gpunode.util.threads import stat_fields

# The position of num_threads in `Process.stat`.
NUM_THREADS_FIELD = 17


@dataclass(frozen=True)
class Process:
    """A process of the host. It may end at any time, after which it reads as empty."""

    root: Root
    pid: int

    def read(self, name: str) -> str:
        """Returns a file of the process's directory in /proc, or "" if it cannot be read."""
        texts = (self.root.read(f"{directory}/{name}") for directory in self._directories())
        return next(filter(None, texts), "")

    @property
    def stat(self) -> list[str]:
        """The fields of its `stat` file from the state on, or none if the process is gone."""
        return stat_fields(self.root.read(f"/proc/{self.pid}/stat") or "")

    @property
    def has_ended(self) -> bool:
        """Whether all of its threads have ended. Its state describes only the main thread."""
        fields = self.stat
        return not fields or (fields[0] == "Z" and int(fields[NUM_THREADS_FIELD]) <= 1)

    @property
    def name(self) -> str:
        return self.read("comm") or "?"

    @property
    def arguments(self) -> list[str]:
        return self.read("cmdline").rstrip("\0").split("\0")

    @property
    def real_uid(self) -> int | None:
        uids = self.read("status").partition("\nUid:")[2].split()
        return int(uids[0]) if uids else None

    @property
    def open_files_limits(self) -> tuple[int, int] | None:
        """The soft and hard limits on its open files."""
        limits = re.search(r"^Max open files +(\d+) +(\d+)", self.read("limits"), re.M)
        return (int(limits[1]), int(limits[2])) if limits else None

    def open_files(self) -> dict[str, str]:
        """Returns the path that each open descriptor leads to, by the descriptor's number."""
        targets = {}
        for directory in self._directories():
            descriptors = self.root.path(f"{directory}/fd")
            for number in self.root.names(f"{directory}/fd") or ():
                with contextlib.suppress(OSError):
                    # A host can have a million descriptors, and a Path for each is slow.
                    target = os.readlink(f"{descriptors}/{number}")  # noqa: PTH115
                    targets[number] = target.removesuffix(" (deleted)")
            if targets:
                break
        return targets

    def _directories(self) -> Iterator[str]:
        """Yields its directory in /proc, and then those of its threads if the main one has ended.

        A killed job with a thread stuck in the driver still holds the GPU, but the kernel then
        shows its descriptors and arguments only under that thread.
        """
        directory = f"/proc/{self.pid}"
        yield directory
        if self.stat[:1] == ["Z"]:
            for thread in self.root.names(f"{directory}/task") or ():
                yield f"{directory}/task/{thread}"


def processes(root: Root) -> Iterator[Process]:
    return (Process(root, int(name)) for name in root.names("/proc") or () if name.isdecimal())


def describe_processes(found: Iterable[Process]) -> str | None:
    """Lists processes by name and pid for a message. Returns None if there are none."""
    ordered = sorted(found, key=lambda process: process.pid)
    return (
        listed((f"{printable(process.name)} (pid {process.pid})" for process in ordered), 16)
        or None
    )
