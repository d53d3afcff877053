"""Runs the checks side by side, and stops waiting for them at the deadline."""

import os
import threading
import time
from collections.abc import Sequence

from gpunode.base.errors import describe
from gpunode.model import Check, Fact, Finding, Severity

WHY = "What could not be checked may be broken."


def run_checks(checks: Sequence[Check], timeout: float) -> list[Fact | Finding]:
    deadline = time.monotonic() + timeout
    results: list[list[Fact | Finding]] = [[] for _ in checks]
    # Daemon threads, since one that is stuck cannot be cancelled and must not hold up our exit.
    threads = [
        threading.Thread(target=_collect, args=pair, daemon=True)
        for pair in zip(checks, results, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))

    gathered: list[Fact | Finding] = []
    for check, thread, so_far in zip(checks, threads, results, strict=True):
        is_late = thread.is_alive()
        gathered += so_far
        if is_late:
            seen = f"the check of {check.subject} did not end in {timeout:g} s"
            fix = f"gpunode doctor --timeout {max(60, 2 * timeout):g}"
            late = Finding("doctor.timed_out", check.link, Severity.UNCHECKED, seen, WHY, fix)
            gathered.append(late)
    return gathered


def _collect(check: Check, results: list[Fact | Finding]) -> None:
    try:
        for result in check.run():
            results.append(result)
    except Exception as error:  # A broken host is the usual case, and costs only this check.
        seen = f"{check.subject} could not be checked: {describe(error)}"
        fix = "sudo gpunode doctor" if os.geteuid() else "Mend that, and run gpunode doctor again."
        results.append(Finding("doctor.failed", check.link, Severity.UNCHECKED, seen, WHY, fix))
