"""What is wrong, in the operator's terms."""

from dataclasses import dataclass
from enum import Enum


class Severity(str, Enum):
    NOTE = "note"
    WARNING = "warning"
    UNCHECKED = "unchecked"
    FAULT = "fault"


@dataclass(frozen=True)
class Problem:
    """Something missing or broken: a stable id, what was seen and what to do about it."""

    id: str
    severity: Severity
    seen: str
    fix: str
