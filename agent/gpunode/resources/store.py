"""The profile and the terms that were last in force, for the next start. See docs/pools.md."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpunode.model import MAX_DEVICES, Problem, Severity, problem_ids
from gpunode.resources.transitions import AdvertisedDevice
from gpunode.util.clock import Clock
from gpunode.util.state_file import StateFile, StateFileError
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import in_thread
from gpunode.util.watchable import Watchable

RETRY_INTERVAL = 10


@dataclass(frozen=True)
class StoredResources:
    # The last label that named a profile, or that was empty.
    profile_label: str = ""
    served: dict[str, AdvertisedDevice] = field(default_factory=dict)


class ResourceStore(Watchable[StoredResources]):
    def __init__(self, path: Path, statuses: StatusStore, clock: Clock) -> None:
        self._file = StateFile(path, StoredResources, stored_names={"config": "terms"})
        self._statuses = statuses
        self._clock = clock
        self._written = self._read()
        super().__init__(self._written)

    async def keep_written(self) -> None:
        while True:
            remembered = await self.changed_from(self._written)
            try:
                await in_thread(partial(self._file.save, remembered))
            except OSError as error:
                self._report(f"cannot be written: {error.strerror}", "Free or mend the disk.")
                await self._clock.sleep(RETRY_INTERVAL)
            else:
                self._written = remembered
                self._statuses.set_problems("offers memory")

    def _read(self) -> StoredResources:
        try:
            stored = self._file.load() or StoredResources()
            configs = (device.config for device in stored.served.values())
            if any(config and config.replicas > MAX_DEVICES for config in configs):
                raise StateFileError(self._file.path, "too many replicas")
        except StateFileError as error:
            self._report(f"cannot be read: {error.cause}", "It is written anew.")
            return StoredResources()
        return stored

    def _report(self, cause: str, fix: str) -> None:
        seen = f"the last profile and pools are not remembered, since {self._file.path} {cause}"
        self._statuses.set_problems(
            "offers memory", Problem(problem_ids.POOL_FORGETFUL, Severity.WARNING, seen, fix)
        )
