"""What matters to GPUs in a runtime's configuration, in terms that all runtimes share."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum


class Cdi(str, Enum):
    ON = "on"
    OFF = "off"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class HandlerSummary:
    """None where the handler is not runc or its like, or does not say."""

    program: str | None
    cgroup_driver: str | None


@dataclass(frozen=True)
class Summary:
    version: str
    cri_enabled: bool
    cdi: Cdi
    default_handler: str
    handlers: Mapping[str, HandlerSummary]
    tells_cgroup_driver: bool
