"""The agent's only source of time. Tests replace it with a clock that they advance manually."""

import asyncio
import time
from collections.abc import Awaitable
from typing import NoReturn, TypeVar

from gpunode.util.tasks import first_of

T = TypeVar("T")


class Clock:
    """The real clock."""

    def now(self) -> float:
        """Returns monotonic seconds, which changes to the wall clock do not affect."""
        return time.monotonic()

    def wall_time(self) -> float:
        """Returns the seconds since 1970. Use it for timestamps, and never to measure time."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def within(self, seconds: float, awaitable: Awaitable[T]) -> T:
        """Returns the result of `awaitable`, or raises TimeoutError after `seconds`."""

        async def expire() -> NoReturn:
            await self.sleep(seconds)
            raise TimeoutError(f"no answer in {seconds:g} s")

        result: T = await first_of(awaitable, expire())
        return result
