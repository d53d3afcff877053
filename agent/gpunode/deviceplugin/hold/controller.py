"""Runs the lease holder while a GPU is allocated, and tells it when kubelet may go on."""

import asyncio
import json
from dataclasses import replace
from functools import partial

from gpunode.config.settings import Config
from gpunode.deviceplugin.hold import holder
from gpunode.deviceplugin.hold.files import HOST_RESOLV_CONF, HoldFiles, choose_files
from gpunode.deviceplugin.hold.holder import HolderState, KubeletWait
from gpunode.deviceplugin.hold.report import HoldReport
from gpunode.deviceplugin.hold.sync_loop import SyncLoop
from gpunode.kubelet import PLUGIN_DIRECTORY, checkpoint
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.kubelet.discovery import Kubelet, find_kubelet
from gpunode.kubelet.sockets import KUBELET_SOCKET
from gpunode.model import Resource, Status
from gpunode.util.clock import Clock
from gpunode.util.deadline import MAX_DELAY
from gpunode.util.processes import listener_pid
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel, first_of, in_thread
from gpunode.util.watchable import Watchable, until_any_is_set
from gpunode.util.worker_client import WorkerError, WorkerProcess, python_command

# How often the holder is asked for its state: while kubelet starts, while it is stopped, and while
# it is running. The holder also says at once when a hold has begun.
STARTING_INTERVAL, STOPPED_INTERVAL, RUNNING_INTERVAL = 0.05, 1, 10
# The watchdog: a holder that does not answer within this time is killed, which ends its leases.
ANSWER_DEADLINE = 3
RESTART_DELAY = 1
# Kubelet's settings are also read whenever it connects or disconnects.
SETTINGS_INTERVAL = 60


class HoldController:
    """The agent's task for the admission hold."""

    def __init__(
        self,
        root: Root,
        configs: Watchable[Config],
        allocations: AllocationTracker,
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._root = root
        self._configs = configs
        self._allocations = allocations
        self._statuses = statuses
        self._clock = clock
        self._report = HoldReport(statuses, clock)
        self._checkpoint = str(root.path(checkpoint.FILE))
        self._hold_began = asyncio.Event()
        self._kubelet = Kubelet()
        self._files = HoldFiles()
        # The connected resources when kubelet's settings were last read, and the time of that.
        self._settings_read: tuple[frozenset[str], float] | None = None
        self._sync_loop: SyncLoop | None = None
        self._journal: asyncio.Task[None] | None = None

    async def run(self) -> None:
        try:
            await self._allocations.views.until(lambda view: view is not None)
            while True:
                seen = self._inputs()
                await self._read_settings()
                if self._is_wanted():
                    await self._run_holder()
                else:
                    self._publish()
                    await first_of(self._changed_from(seen), self._clock.sleep(SETTINGS_INTERVAL))
        finally:
            self._report.set_unavailable("the agent's admission hold is not running")

    async def _run_holder(self) -> None:
        resolv_conf = str(self._root.path(HOST_RESOLV_CONF))
        command = python_command(holder.__name__, resolv_conf)
        process = WorkerProcess(
            command, self._clock, on_notification=lambda _: self._hold_began.set()
        )
        try:
            async with process:
                await self._direct(process)
        except WorkerError as error:
            self._report.record_failure(str(error))
            await self._clock.sleep(RESTART_DELAY)
        finally:
            await self._follow_sync_loop(None)

    async def _direct(self, process: WorkerProcess) -> None:
        """Exchanges requests with the holder for as long as the hold is wanted."""
        # A kubelet that was listening before the holder started is past both files.
        kubelet, passes = self._listening_kubelet(), self._paths()
        while self._is_wanted():
            seen = self._inputs()
            self._hold_began.clear()
            state = await self._ask(process, self._paths(), kubelet, passes)
            await self._read_settings()
            kubelet, passes = (None, []) if state["is_idle"] else await self._decide(state["wait"])
            if not kubelet:
                timer = self._clock.sleep(self._interval(state))
                await first_of(self._changed_from(seen), self._hold_began.wait(), timer)
            if state["is_idle"] or kubelet:
                await self._follow_sync_loop(None)
        await self._ask(process, [], None, [])

    def _interval(self, state: HolderState) -> float:
        is_connected = bool(self._statuses.value.connected_resources)
        if state["wait"] or (is_connected and not state["is_idle"]):
            return STARTING_INTERVAL
        return RUNNING_INTERVAL if is_connected else STOPPED_INTERVAL

    async def _ask(
        self, process: WorkerProcess, files: list[str], kubelet: int | None, passes: list[str]
    ) -> HolderState:
        """Has these files leased, but for the `passes` of this kubelet. Returns the state."""
        request = {
            "files": files,
            "kubelet": kubelet,
            "passes": passes,
            "pod_resources_socket": str(self._allocations.client.socket),
        }
        state: HolderState = await process.ask(json.dumps(request), ANSWER_DEADLINE, MAX_DELAY)
        for ended in state["ended"]:
            self._report.record_hold(ended["seconds"], ended["outcome"])
        self._publish(state)
        return state

    async def _decide(self, wait: KubeletWait | None) -> tuple[int | None, list[str]]:
        """Returns the kubelet that may go on, if any, and the files that it may pass."""
        if wait and self._checkpoint in wait["paths"]:
            is_held_elsewhere = len(wait["paths"]) > 1
            if not is_held_elsewhere:
                await self._follow_sync_loop(wait)
            is_time = self._sync_loop and self._sync_loop.has_begun_long_sleep
            if is_held_elsewhere or (is_time and self._statuses.value.snapshot.is_complete):
                return wait["pid"], [self._checkpoint]
        elif _are_served_resources_connected(self._statuses.value):
            kubelet = self._listening_kubelet()
            if await self._has_kubelet_our_lists():
                return kubelet, [*self._paths(), *(wait["paths"] if wait else ())]
        return None, []

    async def _follow_sync_loop(self, wait: KubeletWait | None) -> None:
        """Follows the sync loop of a kubelet that is held. With None, it stops following."""
        pid = wait["pid"] if wait else None
        if self._journal and self._sync_loop and self._sync_loop.pid != pid:
            await cancel(self._journal)
            self._sync_loop = self._journal = None
        if wait and not self._sync_loop:
            self._sync_loop = SyncLoop(self._root, wait["pid"], wait["started_at"], self._clock)
            self._journal = asyncio.create_task(self._sync_loop.follow_journal())

    async def _has_kubelet_our_lists(self) -> bool:
        """Returns whether kubelet has processed a list that has each allocated, Healthy ID."""
        resources, view = self._statuses.value.served_resources, self._allocations.views.value
        expected = {
            device_id
            for allocation in (view.allocations if view else ())
            if (resource := resources.get(allocation.resource))
            for device_id in _listed_healthy(resource, allocation.device_ids)
        }
        return await self._allocations.client.are_allocatable(expected)

    def _is_wanted(self) -> bool:
        return self._obstacle() is None and self._has_allocations()

    def _obstacle(self) -> str | None:
        """Returns why kubelet would not be held, even with a GPU allocated."""
        config, status = self._configs.value, self._statuses.value
        if not config.hold_admission:
            return "hold_admission is false"
        if config.shadow or (status.conflicts and not status.served_resources):
            return "another device plugin advertises the GPUs"
        return self._files.obstacle if self._kubelet.installed else "no kubelet is installed"

    def _has_allocations(self) -> bool:
        """Returns whether a pod has one of our devices or, until those are known, any device."""
        status, view = self._statuses.value, self._allocations.views.value
        served = status.served_resources
        return any(
            allocation.resource in served or not status.snapshot.is_complete
            for allocation in (view.allocations if view else ())
        )

    def _inputs(self) -> object:
        return self._obstacle(), self._has_allocations(), self._statuses.value.connected_resources

    async def _changed_from(self, seen: object) -> None:
        while self._inputs() == seen:
            await until_any_is_set(self._statuses, self._allocations.views, self._configs)

    async def _read_settings(self) -> None:
        connected, now = self._statuses.value.connected_resources, self._clock.now()
        last = self._settings_read
        # While kubelet waits for its release, the files no longer matter, and time does.
        if self._report.is_holding or (
            last and last[0] == connected and now - last[1] < SETTINGS_INTERVAL
        ):
            return
        self._settings_read = connected, now
        kubelet = await in_thread(partial(find_kubelet, self._root))
        if kubelet.pid is None and kubelet.resolv_conf is None:
            # The setting may come from a flag of its unit, which only a running kubelet shows.
            kubelet = replace(kubelet, resolv_conf=self._kubelet.resolv_conf)
        self._kubelet, self._files = kubelet, choose_files(self._root, kubelet)

    def _paths(self) -> list[str]:
        resolv_conf = self._files.resolv_conf
        return [self._checkpoint, *([str(self._root.path(resolv_conf))] if resolv_conf else [])]

    def _listening_kubelet(self) -> int | None:
        return listener_pid(str(self._root.path(f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}")))

    def _publish(self, state: HolderState | None = None) -> None:
        """Reports at which file kubelet would be held, given the holder's state if it runs."""
        if obstacle := self._obstacle():
            is_unexpected = obstacle == self._files.obstacle
            self._report.set_unavailable(obstacle, is_unexpected)
            return
        errors = state["errors"] if state else {}
        file, reason = self._files.resolv_conf, self._files.resolv_conf_obstacle
        if file and (error := errors.get(str(self._root.path(file)))):
            file, reason = None, f"{file} cannot be leased: {error}"
        if not file and (error := errors.get(self._checkpoint)):
            reason = f"{reason}, and kubelet's checkpoint cannot be leased: {error}"
            self._report.set_unavailable(reason, is_unexpected=True)
        else:
            self._report.set_available(file or checkpoint.FILE, reason, state)


def _are_served_resources_connected(status: Status) -> bool:
    served = status.served_resources.keys()
    return status.snapshot.is_complete and status.connected_resources >= served


def _listed_healthy(resource: Resource, device_ids: tuple[str, ...]) -> list[str]:
    """Returns those of the device IDs that the resource's device list has as Healthy."""
    return [
        device_id
        for device_id in device_ids
        if device_id in resource.readmission_ids
        or any(not device.fault and device.has_device(device_id) for device in resource.devices)
    ]
