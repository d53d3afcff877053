"""Runs an MPS daemon for each GPU that is shared through MPS, and for no other."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from gpunode.model import (
    MPS_REPLICAS_ANNOTATION,
    ContainerEdits,
    Device,
    Gpu,
    Problem,
    Severity,
    Sharing,
    problem_ids,
)
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.tasks import cancel, first_of, in_thread
from gpunode.util.watchable import Watchable
from gpunode.vendors.interface import MpsControl

CHECK_INTERVAL = 5


def with_sharing_edits(device: Device, control: MpsControl | None) -> Device:
    """Returns the device with the edits that make its containers MPS clients, if it uses MPS."""
    if not (control and device.config and device.config.sharing is Sharing.MPS):
        return device
    replicas = ContainerEdits(annotations={MPS_REPLICAS_ANNOTATION: str(device.config.replicas)})
    return replace(device, sharing_edits=control.edits(device, device.config.resource) | replicas)


class MpsManager:
    """Starts, checks and stops one vendor's MPS daemons, to match what `want` last asked for."""

    def __init__(self, control: MpsControl, clock: Clock) -> None:
        self._control = control
        self._clock = clock
        # By GPU ID: the number of replicas, or None to leave that GPU's daemon as it is.
        self._wanted = Watchable[Mapping[str, int | None] | None](None)
        self._gpus: Mapping[str, Gpu] = {}
        # By GPU ID: the number of replicas that its daemon was last checked for, and any fault.
        self._checked: dict[str, tuple[int, Problem | None]] = {}
        # The IDs of the GPUs whose daemon has been started and not stopped.
        self.started = set(control.started())

    def want(self, gpus: Mapping[str, Gpu], replicas: Mapping[str, int | None]) -> None:
        """Sets which GPUs should have a daemon. The daemon of any other GPU will be stopped."""
        self._gpus = gpus
        if replicas != self._wanted.value:
            self._wanted.set(replicas)

    def is_checked(self, gpu_id: str, replicas: int) -> bool:
        """Returns whether the GPU's daemon has been checked with this number of replicas."""
        return gpu_id in self._checked and self._checked[gpu_id][0] == replicas

    def fault(self, gpu_id: str) -> Problem | None:
        return self._checked[gpu_id][1] if gpu_id in self._checked else None

    async def run(self, on_change: Callable[[], None]) -> None:
        """Manages the daemons, with a task for each GPU so that one that hangs delays no other."""
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                wanted = await self._wanted.until(lambda wanted: wanted is not None) or {}
                for gpu_id in {*wanted, *self.started} - tasks.keys():
                    tasks[gpu_id] = asyncio.create_task(self._reconcile(gpu_id, on_change))
                ended = (
                    [asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)]
                    if tasks
                    else []
                )
                await first_of(self._wanted.changed_from(wanted), *ended)
                for gpu_id in [gpu_id for gpu_id, task in tasks.items() if task.done()]:
                    tasks.pop(gpu_id).result()
        finally:
            await cancel(*tasks.values())

    async def _reconcile(self, gpu_id: str, on_change: Callable[[], None]) -> None:
        while gpu_id in (wanted := self._wanted.value or {}) or gpu_id in self.started:
            before = self._checked.get(gpu_id), gpu_id in self.started
            if gpu_id not in wanted:
                await self._stop(gpu_id)
            elif replicas := wanted[gpu_id]:
                await self._check(self._gpus[gpu_id], replicas)
            if before != (self._checked.get(gpu_id), gpu_id in self.started):
                on_change()
            await first_of(self._wanted.changed_from(wanted), self._clock.sleep(CHECK_INTERVAL))
        self._checked.pop(gpu_id, None)

    async def _check(self, gpu: Gpu, replicas: int) -> None:
        fault = None
        try:
            await in_thread(partial(self._control.keep_running, gpu, replicas))
        except (GpunodeError, OSError) as error:
            fault = _failed(f"does not work for GPU {gpu.index}", gpu.id, error)
        self._checked[gpu.id] = replicas, fault
        self.started |= {gpu.id} & {*self._control.started()}

    async def _stop(self, gpu_id: str) -> None:
        self._checked.pop(gpu_id, None)
        try:
            await in_thread(partial(self._control.stop, gpu_id))
        except (GpunodeError, OSError) as error:
            self._checked[gpu_id] = 0, _failed(f"cannot be stopped for {gpu_id}", gpu_id, error)
        else:
            self.started.discard(gpu_id)


def _failed(what: str, gpu_id: str, error: Exception) -> Problem:
    fix = f"Read `journalctl -u gpunode-mps@{gpu_id}`. gpunode keeps trying."
    return Problem(problem_ids.MPS_FAILED, Severity.FAULT, f"MPS {what}: {describe(error)}", fix)
