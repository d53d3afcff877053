"""The frozen values that flow from the hardware to kubelet, the Node, metrics and the CLI."""

from gpunode.model.checks import Check, Fact, Finding, Inquiry, Link
from gpunode.model.hardware import (
    Driver,
    DriverState,
    Gpu,
    Inventory,
    LinkReading,
    Makeup,
    PciDevice,
    Readings,
    Sample,
    Slice,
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
from gpunode.model.injection import Edits, File, Kit, Mount, Parts
from gpunode.model.offers import Holding, Resource, Sharing, Terms, Unit, unit_id_of
from gpunode.model.problems import Problem, Severity
from gpunode.model.status import PROFILE_LABEL, Snapshot, Status

__all__ = [
    "PROFILE_LABEL",
    "Action",
    "Blame",
    "Check",
    "Driver",
    "DriverState",
    "Edits",
    "Fact",
    "File",
    "Finding",
    "Gpu",
    "Happening",
    "Holding",
    "Inquiry",
    "Inventory",
    "Kind",
    "Kit",
    "Link",
    "LinkReading",
    "Maintenance",
    "Makeup",
    "Mount",
    "Parts",
    "PciDevice",
    "Problem",
    "Readings",
    "Resource",
    "Rule",
    "Sample",
    "Severity",
    "Sharing",
    "Signal",
    "Slice",
    "Snapshot",
    "Status",
    "Terms",
    "Unit",
    "Verdict",
    "Withdrawal",
    "unit_id_of",
]
