"""The problems that are reported when a busy host does not run a vendor's worker."""

from collections.abc import Callable

from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.deadline import MAX_DELAY

WARN_AFTER = 10
FIX = (
    "Find the load with `systemd-cgtop`, and check that `systemctl status gpunode` shows the agent "
    "in gpunode.slice with no CPU quota or memory limit."
)


def unwatched(cause: str) -> Problem:
    """Returns the fault for a worker that was starved for too long to go on waiting."""
    seen = f"the GPUs are not being watched, because the worker that reads them failed: {cause}"
    return Problem(problem_ids.AGENT_UNWATCHED, Severity.FAULT, seen, FIX)


class StarvationWarning:
    """Reports `agent.starved` from a long-delayed poll until the next poll that is on time."""

    def __init__(self, report: Callable[[Problem | None], None]) -> None:
        self._report = report
        self._is_delayed = False

    def note_delay(self, seconds: float) -> None:
        if seconds >= WARN_AFTER:
            self._is_delayed = True
            seen = (
                f"the worker that reads the GPUs has waited over {WARN_AFTER} s for a CPU or for "
                f"memory. The GPUs stay in service unless it waits {MAX_DELAY} s"
            )
            self._report(Problem(problem_ids.AGENT_STARVED, Severity.WARNING, seen, FIX))

    def end_poll(self) -> None:
        if not self._is_delayed:
            self.clear()
        self._is_delayed = False

    def clear(self) -> None:
        self._report(None)
