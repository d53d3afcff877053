"""The values that describe a runtime's configuration, whichever runtime it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


@dataclass(frozen=True)
class Handler:
    """A vendor's wrapper around runc, and the handler name by which a RuntimeClass selects it."""

    name: str
    program: str
    # The doctor's sentence on what goes wrong when this program is the default handler's.
    risk_as_default: str
    # The doctor's sentence on what goes wrong when the program is needed and is not installed.
    risk_if_missing: str


@dataclass(frozen=True)
class DesiredConfig:
    """The optional settings to give a runtime. CRI and CDI are always wanted."""

    # The vendor's handler, with its program's full path. None if the program is not installed.
    handler: Handler | None = None
    set_default: bool = False
    # The handler's table as gpunode last wrote it. It is a copy of another handler, and is kept in
    # step with that one until someone else changes it.
    written_handler: dict[str, Any] | None = None
    # The name of the default handler that the vendor's replaced.
    former_default: str | None = None
    # Whether an injection strategy needs CDI. It is called only where enabling CDI can do harm.
    needs_cdi: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class RuntimePlan:
    """The file changes that would bring about a DesiredConfig, and what to tell the user."""

    # The new text of each file that changes.
    texts: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The files from which gpunode's settings are to be removed.
    reverted: tuple[str, ...] = ()


class CdiState(str, Enum):
    """Whether a runtime accepts CDI devices from kubelet."""

    ON = "on"
    OFF = "off"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class HandlerSummary:
    """A handler's program and cgroup driver. Both are None if it does not use a runc shim."""

    program: str | None
    cgroup_driver: str | None


@dataclass(frozen=True)
class ConfigSummary:
    """The parts of a runtime's configuration that matter to GPUs."""

    version: str
    cri_enabled: bool
    cdi: CdiState
    default_handler: str
    handlers: Mapping[str, HandlerSummary]
    # Whether the runtime tells kubelet its cgroup driver through CRI.
    reports_cgroup_driver: bool
