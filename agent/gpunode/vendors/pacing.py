"""Decides when a source polls again."""

from gpunode.model import DriverState, Inventory
from gpunode.util.tasks import first_of
from gpunode.vendors.interface import SourceContext

# Seconds between polls while no GPU is healthy, and the least between two requested polls.
RETRY_INTERVAL = 2
MIN_REQUEST_INTERVAL = 1


class Pacing:
    """Waits between a source's polls."""

    def __init__(self, context: SourceContext) -> None:
        self._context = context
        self._clock = context.clock
        self._request_count = context.poll_requests.value
        self._requested_at = -float("inf")

    async def wait(self, inventory: Inventory) -> None:
        """Waits for the poll interval, or for less while the host has GPUs and none is healthy.

        A poll request ends the wait early, even if it was made during the last poll.
        """
        interval = self._context.poll_interval()
        is_settled = inventory.healthy_count or inventory.driver.state is DriverState.NO_HARDWARE
        pause = self._clock.sleep(interval if is_settled else min(interval, RETRY_INTERVAL))
        await first_of(pause, self._until_requested())
        self._request_count = self._context.poll_requests.value

    async def _until_requested(self) -> None:
        await self._context.poll_requests.changed_from(self._request_count)
        await self._clock.sleep(
            max(0, self._requested_at + MIN_REQUEST_INTERVAL - self._clock.now())
        )
        self._requested_at = self._clock.now()
