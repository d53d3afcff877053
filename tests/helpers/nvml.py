"""NVIDIA's source, with real workers over the simulated library, on a clock moved by hand."""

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
from helpers.processes import children

LONGEST_POLL_INTERVAL = 10


def faulty(inventory):
    return [gpu.index for gpu in inventory.gpus if gpu.fault]


def problem_ids(inventory):
    return [problem.id for problem in inventory.problems]


class RunningSource:
    """Polls by itself. Its time passes only while all its workers sleep, so load cannot matter."""

    def __init__(self, root, clock):
        self.host = SimulatedHost(root)
        self.host.install(load_profile(find_profile("h100x8")))
        self.clock, self.stuck = clock, StuckWorkers()
        self.inventories, self.warnings = [], []
        preparation = Preparation(self.host.nvidia, self.host.root, clock, is_confined=False)
        self.services = SourceContext(
            clock,
            lambda: LONGEST_POLL_INTERVAL,
            preparation.request,
            report_problem=self.warnings.append,
        )
        self._others = set(children(os.getpid()))
        self._task = None

    def start(self):
        source = NvmlPoller(
            self.host.root, self.host.nvidia.worker_command, self.services, self.stuck
        )

        async def poll():
            async for inventory in source.observe():
                self.inventories.append(inventory)

        self._task = asyncio.create_task(poll())
        return self

    async def stop(self):
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=30)

    def inject(self, *calls, **faults):
        self.host.inject(Faults(calls=calls, **faults))

    def release(self):
        self.services.releases.set(self.services.releases.value + 1)
        self.services.request_poll()

    @property
    def workers(self):
        return sorted(set(children(os.getpid())) - self._others)

    async def until(self, condition, within):
        """Returns the first new inventory that meets the condition. It must come in this time."""
        end, seen = self.clock.now() + within, len(self.inventories)
        while True:
            await self.until_workers_sleep()
            if found := [each for each in self.inventories[seen:] if condition(each)]:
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
        end, calm, before = time.monotonic() + 90, 0, None
        while calm < 3:
            assert time.monotonic() < end
            assert not self._task.done(), self._task.result()
            await asyncio.sleep(0.002 if calm else 0.025)
            threads = read_threads([os.getpid()])
            state = threads.keys(), len(self.inventories)
            is_calm = state == before and all(
                each.state in "ST" for tid, each in threads.items() if tid not in self._others
            )
            calm, before = calm + 1 if is_calm else 0, state
