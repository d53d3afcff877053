"""Saves the profile label and each device's resource config in offers.json.

See docs/internals/file-formats.md.
"""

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
TASK = "resource store"
# The keys in offers.json, by the names of the fields.
STORED_NAMES = {"devices": "served", "config": "terms"}


@dataclass(frozen=True)
class StoredResources:
    """The content of offers.json."""

    # The last value of the Node's label that named a config profile, or that was empty.
    profile_label: str = ""
    # How each device was last advertised, by hardware ID.
    devices: dict[str, AdvertisedDevice] = field(default_factory=dict)


class ResourceStore(Watchable[StoredResources]):
    """The StoredResources, which are loaded at the start and saved after each change."""

    def __init__(self, path: Path, statuses: StatusStore, clock: Clock) -> None:
        self._file = StateFile(path, StoredResources, stored_names=STORED_NAMES)
        self._statuses = statuses
        self._clock = clock
        self._written = self._read()
        super().__init__(self._written)

    async def keep_written(self) -> None:
        """Saves each new value, and tries again while the file cannot be written."""
        while True:
            stored = await self.changed_from(self._written)
            try:
                await in_thread(partial(self._file.save, stored))
            except OSError as error:
                fix = f"Check that {self._file.path.parent} is writable and has free space."
                self._report(f"cannot be written: {error.strerror}", fix)
                await self._clock.sleep(RETRY_INTERVAL)
            else:
                self._written = stored
                self._statuses.set_problems(TASK)

    def _read(self) -> StoredResources:
        try:
            stored = self._file.load() or StoredResources()
            configs = (device.config for device in stored.devices.values())
            if any(config and config.replicas > MAX_DEVICES for config in configs):
                raise StateFileError(self._file.path, "too many replicas")
        except StateFileError as error:
            fix = "Nothing needs to be done: gpunode writes a new file."
            self._report(f"cannot be read: {error.cause}", fix)
            return StoredResources()
        return stored

    def _report(self, cause: str, fix: str) -> None:
        seen = f"the last profile and pools are not remembered, since {self._file.path} {cause}"
        problem = Problem(problem_ids.POOL_FORGETFUL, Severity.WARNING, seen, fix)
        self._statuses.set_problems(TASK, problem)
