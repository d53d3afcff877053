"""Passes the latest value of something from one task to others."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Watchable(Generic[T]):
    """A value that readers can wait on. A slow reader skips to the newest, so nothing queues up."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._replaced = asyncio.Event()

    @property
    def value(self) -> T:
        return self._value

    def set(self, value: T, notify: bool = True) -> None:
        """Replaces the value. If `notify` is false, waiting readers do not wake."""
        self._value = value
        if notify:
            self._replaced.set()
            self._replaced = asyncio.Event()

    async def until(self, condition: Callable[[T], object]) -> T:
        """Waits until the value meets the condition, and returns it."""
        while not condition(self._value):
            await self._replaced.wait()
        return self._value

    async def changed_from(self, seen: T) -> T:
        """Waits until the value differs from `seen`, and returns it."""
        return await self.until(lambda value: value != seen)
