from dataclasses import dataclass

from gpunode.host import sysctl


@dataclass(frozen=True)
class Floors:
    """The least that each limit should be. The defaults are those of Amazon's EKS images."""

    inotify_instances: int = 8192
    inotify_watches: int = 524288
    open_files: int = 65536
    open_files_hard: int = 1048576

    @property
    def inotify(self) -> dict[str, int]:
        return {
            sysctl.INOTIFY_INSTANCES: self.inotify_instances,
            sysctl.INOTIFY_WATCHES: self.inotify_watches,
        }

    @property
    def descriptors(self) -> dict[str, int]:
        return dict.fromkeys((sysctl.PROCESS_FILES, sysctl.SYSTEM_FILES), self.open_files_hard)
