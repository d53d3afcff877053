"""The agent's one source of time. Tests replace it with a clock that they move by hand."""

import asyncio
import time
from collections.abc import Awaitable
from typing import NoReturn, TypeVar

from gpunode.util.tasks import first_of

T = TypeVar("T")


class Clock:
    def now(self) -> float:
        """Seconds that only ever go forward, whatever happens to the wall clock."""
        return time.monotonic()

    def wall_time(self) -> float:
        """Seconds since 1970. For telling people, never for timing."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def within(self, seconds: float, awaitable: Awaitable[T]) -> T:
        """The result of `awaitable`, or TimeoutError."""

        async def expire() -> NoReturn:
            await self.sleep(seconds)
            raise TimeoutError(f"no answer in {seconds:g} s")

        result: T = await first_of(awaitable, expire())
        return result
