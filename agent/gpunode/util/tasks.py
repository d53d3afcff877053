"""asyncio helpers: waiting for the first of several things, cancelling, and using a thread."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def first_of(*awaitables: Awaitable[Any]) -> Any:
    """Returns the result of the first awaitable to finish, after the others have been cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    return next(task for task in tasks if task in done).result()


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancels the tasks, and waits until they have finished."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def in_thread(function: Callable[[], T]) -> T:
    """Runs a function in a daemon thread, so that a stuck call cannot block the agent's exit."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(outcome)
