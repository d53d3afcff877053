"""The frozen values that flow from the hardware to kubelet, the Node, metrics and the CLI."""

from gpunode.model.checks import Check, Fact, Finding, Inquiry, Link
from gpunode.model.hardware import (
    Driver,
    DriverState,
    Gpu,
    Inventory,
    LinkReading,
    PciDevice,
    Readings,
    Sample,
)
from gpunode.model.health import (
    Action,
    Blame,
    Happening,
    Kind,
    Maintenance,
    Rule,
    Signal,
    Verdict,
    Withdrawal,
)
from gpunode.model.problems import Problem, Severity
from gpunode.model.status import Snapshot, Status

__all__ = [
    "Action",
    "Blame",
    "Check",
    "Driver",
    "DriverState",
    "Fact",
    "Finding",
    "Gpu",
    "Happening",
    "Inquiry",
    "Inventory",
    "Kind",
    "Link",
    "LinkReading",
    "Maintenance",
    "PciDevice",
    "Problem",
    "Readings",
    "Rule",
    "Sample",
    "Severity",
    "Signal",
    "Snapshot",
    "Status",
    "Verdict",
    "Withdrawal",
]
