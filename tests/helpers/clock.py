"""A clock that tests advance by hand, and helpers that wait for asyncio tasks."""

import asyncio

from gpunode.util.clock import Clock
from gpunode.util.watchable import Watchable


class ManualClock(Clock):
    """A clock that moves only when the test calls `advance`."""

    def __init__(self):
        self._now = Watchable(0)
        self._sleeps = Watchable(())

    def now(self):
        return self._now.value

    def wall_time(self):
        return 1_800_000_000 + self.now()

    async def sleep(self, seconds):
        wake_at = self.now() + seconds
        sleep = (seconds, object())
        self._sleeps.set((*self._sleeps.value, sleep))
        try:
            await self._now.until(lambda now: now >= wake_at)
        finally:
            self._sleeps.set(
                tuple(pending for pending in self._sleeps.value if pending is not sleep)
            )

    async def someone_sleeps(self, *durations):
        """Waits until a sleep of one of these lengths has begun, and returns its length."""

        def matching(sleeps):
            return [seconds for seconds, _ in sleeps if seconds in durations]

        return matching(await soon(self._sleeps.until(matching)))[0]

    async def advance(self, seconds):
        self._now.set(self.now() + seconds)
        await settle()


async def settle():
    """Runs every task that is ready, and the tasks that those wake."""
    for _ in range(50):
        await asyncio.sleep(0)


async def soon(awaitable):
    """Returns the awaitable's result, or raises if that takes over 30 s."""
    return await asyncio.wait_for(awaitable, 30)
