"""The minimum limits that `gpunode kernel configure` aims for, and its plan to reach them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpunode.host import sysctl


@dataclass(frozen=True)
class MinimumLimits:
    """The minimum for each limit. The defaults are those of Amazon's EKS images."""

    inotify_instances: int = 8192
    inotify_watches: int = 524288
    open_files: int = 65536
    open_files_hard: int = 1048576

    @property
    def inotify(self) -> dict[str, int]:
        """The minimum for each inotify sysctl."""
        return {
            sysctl.INOTIFY_INSTANCES: self.inotify_instances,
            sysctl.INOTIFY_WATCHES: self.inotify_watches,
        }

    @property
    def descriptors(self) -> dict[str, int]:
        """The minimum for each sysctl that limits open files."""
        return dict.fromkeys((sysctl.PROCESS_FILES, sysctl.SYSTEM_FILES), self.open_files_hard)


# Installed hosts have this text, so changing it would make each of them report a change.
HEADER = "# Written by `gpunode kernel configure`, which overwrites edits.\n"


@dataclass
class TuningPlan:
    """The files to write, and the steps to run on the host afterwards, by their description."""

    files: dict[str, str] = field(default_factory=dict)
    steps: dict[str, Callable[[], None]] = field(default_factory=dict)
    # These steps run only if systemd reloads its unit files.
    checks_after_reload: dict[str, Callable[[], None]] = field(default_factory=dict)
    # A step may add to these as it runs.
    warnings: list[str] = field(default_factory=list)
