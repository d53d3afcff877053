"""Reports the admission hold's state, and each hold that has ended, to the status and the log."""

import logging
from dataclasses import replace

from gpunode.deviceplugin.hold.holder import HolderState
from gpunode.model import HoldStatus, Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.status_store import StatusStore

log = logging.getLogger(__name__)

TASK = "admission hold"
# How each outcome of a hold ends the sentence "kubelet was held for 2 s".
ENDINGS = {
    "released": "so that it has the device lists when it admits pods",
    "timed_out": "which is the limit, and may admit pods without the device lists",
    "interrupted": "until it exited or another program opened the leased file",
    "failed": "until the lease holder failed, and may admit pods without the device lists",
}


class HoldReport:
    """The only writer of `Status.hold`."""

    def __init__(self, statuses: StatusStore, clock: Clock) -> None:
        self._statuses = statuses
        self._clock = clock
        self._holding_since: float | None = None
        # The agent does not report readiness until this has changed, so the leases come first.
        statuses.hold.set(HoldStatus(is_starting=True))

    @property
    def is_holding(self) -> bool:
        return self._holding_since is not None

    def set_available(self, file: str, reason: str | None, state: HolderState | None) -> None:
        """Reports that kubelet would be held at `file`, and why that is not its resolvConf."""
        is_holding = state and state["wait"]
        self._holding_since = (self._holding_since or self._clock.now()) if is_holding else None
        self._set(file, reason, state)
        self._statuses.set_problems(TASK)

    def set_unavailable(self, reason: str, is_unexpected: bool = False) -> None:
        """Reports that kubelet would not be held. An unexpected reason is also a problem."""
        self._holding_since = None
        self._set(None, reason, state=None)
        seen = f"kubelet may fail GPU pods when it starts, since it cannot be held: {reason}"
        fix = "Remove that cause. Until then, drain the node before you restart kubelet."
        problem = Problem(problem_ids.KUBELET_UNPROTECTED, Severity.WARNING, seen, fix)
        self._statuses.set_problems(TASK, problem if is_unexpected else None)

    def record_hold(self, seconds: float, outcome: str) -> None:
        level = logging.INFO if outcome == "released" else logging.WARNING
        fields = {"GPUNODE_HOLD_SECONDS": f"{seconds:.3f}", "GPUNODE_HOLD_OUTCOME": outcome}
        log.log(level, "kubelet was held for %.2f s, %s", seconds, ENDINGS[outcome], extra=fields)
        status = self._statuses.hold.value
        counts = {**status.counts, outcome: status.counts.get(outcome, 0) + 1}
        self._statuses.hold.set(
            replace(status, counts=counts, last_seconds=seconds, last_outcome=outcome)
        )

    def record_failure(self, cause: str) -> None:
        """Records that the lease holder has ended or been killed, which has released kubelet."""
        if self._holding_since is not None:
            self.record_hold(self._clock.now() - self._holding_since, "failed")
        self.set_unavailable(f"the lease holder failed: {cause}", is_unexpected=True)

    def _set(self, file: str | None, reason: str | None, state: HolderState | None) -> None:
        before = self._statuses.hold.value
        status = replace(
            before,
            is_starting=False,
            file=file,
            reason=reason,
            has_holder=state is not None,
            is_active=bool(state and not state["is_idle"]),
            is_holding=self.is_holding,
        )
        if status != before:
            self._statuses.hold.set(status)
