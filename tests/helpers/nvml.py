"""Runs NVIDIA's source with real workers over the simulated NVML, on a manual clock."""

import asyncio
import os
import time

from gpunode.daemon.preparation import Preparation
from gpunode.sim.faults import Faults
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile
from gpunode.util.deadline import CHECK_INTERVAL
from gpunode.util.threads import read_threads
from gpunode.util.worker_client import StuckWorkers
from gpunode.vendors.interface import SourceContext
from gpunode.vendors.nvidia.source import NvmlPoller
from gpunode.vendors.pacing import RETRY_INTERVAL
from helpers.clock import soon
from helpers.processes import children

LONGEST_POLL_INTERVAL = 10
POLL_INTERVAL = 5


def faulty(inventory):
    """Returns the indexes of the GPUs that have a fault."""
    return [gpu.index for gpu in inventory.gpus if gpu.fault]


def problem_ids(inventory):
    return [problem.id for problem in inventory.problems]


class _SimulatedSource:
    """A simulated host with eight H100s, into which faults can be injected."""

    def __init__(self, root, clock):
        self.host = SimulatedHost(root)
        self.host.install(load_profile(find_profile("h100x8")))
        self.clock, self.stuck = clock, StuckWorkers()
        self._preparation = Preparation(self.host.nvidia, self.host.root, clock, is_confined=False)

    def inject(self, *calls, **faults):
        self.host.inject(Faults(calls=calls, **faults))

    def _observe(self, context):
        command = self.host.nvidia.worker_command
        return NvmlPoller(self.host.root, command, context, self.stuck).observe()


class _ContextWithoutPollRequests(SourceContext):
    def request_poll(self):
        """Ignores the request, so that only the test decides when a poll happens."""


class SteppedSource(_SimulatedSource):
    """A source that polls once each time that the test calls `poll`."""

    def __init__(self, root, clock):
        super().__init__(root, clock)
        context = _ContextWithoutPollRequests(
            clock, lambda: POLL_INTERVAL, self._preparation.request
        )
        self._inventories = self._observe(context)
        self._has_polled = False

    async def poll(self):
        pending = asyncio.ensure_future(anext(self._inventories))
        if self._has_polled:
            await self.clock.advance(await self.clock.someone_sleeps(POLL_INTERVAL, RETRY_INTERVAL))
        self._has_polled = True
        return await soon(pending)

    async def poll_until(self, condition):
        async def keep_polling():
            while not condition(inventory := await self.poll()):
                pass
            return inventory

        return await soon(keep_polling())

    async def stop(self):
        await self._inventories.aclose()


class RunningSource(_SimulatedSource):
    """A source that polls in the background.

    Its clock advances only while all its workers sleep, so the machine's load cannot affect a test.
    """

    def __init__(self, root, clock):
        super().__init__(root, clock)
        self.inventories, self.warnings = [], []
        self.context = SourceContext(
            clock,
            lambda: LONGEST_POLL_INTERVAL,
            self._preparation.request,
            report_problem=self.warnings.append,
        )
        self._earlier_children = set(children(os.getpid()))
        self._task = None

    def start(self):
        inventories = self._observe(self.context)

        async def poll():
            async for inventory in inventories:
                self.inventories.append(inventory)

        self._task = asyncio.create_task(poll())
        return self

    async def stop(self):
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=30)

    def release(self):
        """Does what `gpunode release` does to a source."""
        self.context.releases.set(self.context.releases.value + 1)
        self.context.request_poll()

    @property
    def workers(self):
        return sorted(set(children(os.getpid())) - self._earlier_children)

    async def until(self, condition, within):
        """Returns the first new inventory that meets the condition, within so many seconds."""
        end, seen = self.clock.now() + within, len(self.inventories)
        while True:
            await self.until_workers_sleep()
            if found := list(filter(condition, self.inventories[seen:])):
                return found[0]
            assert self.clock.now() < end, [(faulty(i), i.problems) for i in self.inventories[-3:]]
            await self.clock.advance(CHECK_INTERVAL)

    async def until_healthy(self, count, within):
        return await self.until(lambda inventory: inventory.healthy_count == count, within)

    async def run_for(self, seconds):
        for _ in range(round(seconds / CHECK_INTERVAL)):
            await self.until_workers_sleep()
            await self.clock.advance(CHECK_INTERVAL)
        await self.until_workers_sleep()

    async def until_workers_sleep(self):
        """Waits until no worker thread has run or started for three checks in a row."""
        end, idle_checks, before = time.monotonic() + 90, 0, None
        while idle_checks < 3:
            assert time.monotonic() < end
            assert not self._task.done(), self._task.result()
            await asyncio.sleep(0.002 if idle_checks else 0.025)
            threads = read_threads([os.getpid()])
            state = threads.keys(), len(self.inventories)
            is_idle = state == before and all(
                thread.state in "ST"
                for tid, thread in threads.items()
                if tid not in self._earlier_children
            )
            idle_checks, before = idle_checks + 1 if is_idle else 0, state
