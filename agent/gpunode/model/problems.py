"""The one type in which the agent and the doctor report that something is wrong."""

from dataclasses import dataclass
from enum import Enum

from gpunode.model.problem_ids import ProblemId, Stage, stage_of


class Severity(str, Enum):
    """How serious a problem is. UNCHECKED means that a check could not be run."""

    NOTE = "note"
    WARNING = "warning"
    UNCHECKED = "unchecked"
    FAULT = "fault"


@dataclass(frozen=True)
class Problem:
    """Something that is missing or broken, as the agent or the doctor reports it."""

    id: ProblemId
    severity: Severity
    # What was observed, and what the user should do about it.
    seen: str
    fix: str
    # Why it matters. Only the doctor's checks say this.
    why: str = ""
    # Set for an id that can come up at more than one of the doctor's stages.
    found_at: Stage | None = None

    @property
    def stage(self) -> Stage:
        return self.found_at or stage_of(self.id)

    def as_json(self) -> dict[str, str]:
        """Returns the problem as `gpunode status --json` shows it."""
        return {"id": self.id, "severity": self.severity, "seen": self.seen, "fix": self.fix}
