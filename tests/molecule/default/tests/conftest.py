"""Each test starts from a snapshot of the lab, so they run in any order and need no clean-up."""

import os

import pytest

from lab.node import Node
from lab.selection import Selection
from lab.snapshots import INSTALLED
from lab.support import PROJECT

FAILURES = PROJECT / "build/lab-failures.txt"
LOGS = PROJECT / "build/lab-logs"
SELECTION = Selection()


def name_of(test):
    return test.nodeid.rpartition("/")[2]


def pytest_collection_modifyitems(items):
    """With LAB_SKIP_UNCHANGED set, skips each long test whose paths are as when it last passed."""
    for item in items:
        if os.environ.get("LAB_SKIP_UNCHANGED") and SELECTION.is_unchanged(name_of(item)):
            item.add_marker(pytest.mark.skip(reason="its paths have not changed since it passed"))


def pytest_runtest_logreport(report):
    if report.failed or (report.passed and report.when == "call"):
        SELECTION.record(name_of(report), has_passed=report.passed)
    if report.failed:
        keep_failure(report)


def keep_failure(report):
    """Saves a failed test's error and the VM's journal, before the next test restores the VM.

    `make lab` prints the errors after Molecule's long output.
    """
    name = name_of(report)
    lines = report.longreprtext.splitlines()
    error = [line[:200] for line in lines if line.startswith("E ")][:3]
    with FAILURES.open("a") as file:
        print(f"FAILED {name}", *error, lines[-1], sep="\n", file=file)
    LOGS.mkdir(exist_ok=True)
    (LOGS / f"{name}.error").write_text(report.longreprtext)
    journal = Node().vm.shell("journalctl --lines=2000", check=False, errors="replace").stdout
    (LOGS / f"{name}.journal").write_text(journal)


@pytest.fixture(autouse=True)
def node(request):
    """The node, in the state that the test's `starts_from` marker names, or else as installed."""
    marker = request.node.get_closest_marker("starts_from")
    (marker.args[0] if marker else INSTALLED).restore()
    return Node()
