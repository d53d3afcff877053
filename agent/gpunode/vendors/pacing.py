"""When a source polls again."""

from gpunode.model import DriverState, Inventory
from gpunode.util.tasks import first_of
from gpunode.vendors.interface import SourceContext

RETRY_INTERVAL = 2
MIN_NUDGE_INTERVAL = 1


class Pacing:
    def __init__(self, context: SourceContext) -> None:
        self._context = context
        self._clock = context.clock
        self._nudges = context.poll_requests.value
        self._nudged_at = -float("inf")

    async def rest(self, inventory: Inventory) -> None:
        """Briefly while no GPU serves, and only until a nudge, even one from during the poll."""
        interval = self._context.poll_interval()
        is_settled = inventory.healthy_count or inventory.driver.state is DriverState.NO_HARDWARE
        pause = self._clock.sleep(interval if is_settled else min(interval, RETRY_INTERVAL))
        await first_of(pause, self._until_nudged())
        self._nudges = self._context.poll_requests.value

    async def _until_nudged(self) -> None:
        await self._context.poll_requests.changed_from(self._nudges)
        await self._clock.sleep(max(0, self._nudged_at + MIN_NUDGE_INTERVAL - self._clock.now()))
        self._nudged_at = self._clock.now()
