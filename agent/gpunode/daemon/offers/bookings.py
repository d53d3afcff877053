"""Which device IDs pods hold: by kubelet's checkpoint, its API, and our own latest replies."""

from collections.abc import Sequence
from dataclasses import replace

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.model import Holding
from gpunode.plugin.checkpoint import Checkpoint
from gpunode.plugin.pods import list_holdings

# Kubelet writes a booking down within this time of our reply.
IN_FLIGHT_SECONDS = 10
MAX_ANSWER_AGE = 5
RECOUNT_INTERVAL = 10


class Bookings:
    def __init__(self, root: Root, clock: Clock) -> None:
        self.recounts = 0
        self._root = root
        self._clock = clock
        self._checkpoint = Checkpoint(root)
        self._listed: list[Holding] | None = None
        self._listed_at = self._recounted_at = 0.0
        self._missing: set[tuple[str, str]] = set()
        self._granted: dict[tuple[str, str], float] = {}

    def note_grant(self, resource: str, device_ids: Sequence[str]) -> None:
        self._granted |= {(resource, each): self._clock.now() for each in device_ids}

    def holdings(self) -> list[Holding] | None:
        """None if there is no telling."""
        if self._clock.now() - self._listed_at > MAX_ANSWER_AGE:
            self._listed = None
        written = self._checkpoint.holdings()
        if written is None and self._listed is None:
            return None
        named = {_key(each): each for each in self._listed or ()}
        found = [replace(named.get(_key(each), each), reply=each.reply) for each in written or ()]
        known, since = set(map(_key, found)), self._clock.now() - IN_FLIGHT_SECONDS
        self._granted = {key: at for key, at in self._granted.items() if at > since}
        granted = {key: Holding(*key, "a pod that is being admitted") for key in self._granted}
        return found + [each for key, each in (granted | named).items() if key not in known]

    async def refresh(self, awaited: Sequence[Holding]) -> None:
        """Being asked makes kubelet forget the pods that have ended, and a list makes it write."""
        self._listed = await list_holdings(self._root, self._clock)
        self._listed_at = self._clock.now()
        if self._listed is None:
            return
        # One that stays missing is an init container's, which the API leaves out.
        missing = set(map(_key, awaited)) - set(map(_key, self._listed))
        is_due = self._listed_at - self._recounted_at >= RECOUNT_INTERVAL
        if missing and (is_due or missing != self._missing):
            self.recounts += 1
            self._recounted_at = self._listed_at
        self._missing = missing


def _key(holding: Holding) -> tuple[str, str]:
    return holding.resource, holding.device_id
