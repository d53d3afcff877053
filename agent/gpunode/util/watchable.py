"""Passes the latest value of something from one task to others."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Watchable(Generic[T]):
    """A value that readers can wait on. A slow reader skips to the newest, so nothing queues up."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def value(self) -> T:
        return self._value

    def set(self, value: T, notify: bool = True) -> None:
        """Replaces the value. If `notify` is false, waiting readers do not wake."""
        self._value = value
        if notify:
            for waiter in self._waiters:
                if not waiter.done():
                    waiter.set_result(None)

    async def until(self, condition: Callable[[T], object]) -> T:
        """Waits until the value meets the condition, and returns it."""
        while not condition(self._value):
            await until_any_is_set(self)
        return self._value

    async def changed_from(self, seen: T) -> T:
        """Waits until the value differs from `seen`, and returns it."""
        return await self.until(lambda value: value != seen)


async def until_any_is_set(*watchables: Watchable[Any]) -> None:
    """Waits until one of the values is next set.

    The caller wakes in the next turn of the event loop. With `first_of` it would take several
    turns, in which the other readers would run first.
    """
    waiter = asyncio.get_running_loop().create_future()
    for watchable in watchables:
        watchable._waiters.append(waiter)
    try:
        await waiter
    finally:
        for watchable in watchables:
            watchable._waiters.remove(waiter)
