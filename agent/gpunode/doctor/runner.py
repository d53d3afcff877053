"""Runs the checks side by side, and stops waiting for them at the deadline."""

import os
import threading
import time
from collections.abc import Sequence

from gpunode.host.programs import ProgramStarvedError
from gpunode.model import Check, Fact, Problem, Severity, problem_ids
from gpunode.util.deadline import Deadline
from gpunode.util.errors import describe
from gpunode.util.threads import read_threads
from gpunode.util.worker_client import WorkerStarvedError

WHY = "What could not be checked may be broken."


def run_checks(checks: Sequence[Check], timeout: float) -> list[Fact | Problem]:
    results: list[list[Fact | Problem]] = [[] for _ in checks]
    # Daemon threads, since one that is stuck cannot be cancelled and must not hold up our exit.
    threads = [
        threading.Thread(target=_collect, args=pair, daemon=True)
        for pair in zip(checks, results, strict=True)
    ]
    is_host_busy = _run(threads, timeout)

    gathered: list[Fact | Problem] = []
    for check, thread, so_far in zip(checks, threads, results, strict=True):
        is_late = thread.is_alive()
        gathered += so_far
        if is_late and is_host_busy:
            gathered.append(_host_busy(check))
        elif is_late:
            seen = f"the check of {check.subject} did not end in {timeout:g} s"
            fix = f"gpunode doctor --timeout {max(60, 2 * timeout):g}"
            late = Problem(
                problem_ids.DOCTOR_TIMED_OUT,
                Severity.UNCHECKED,
                seen,
                fix,
                why=WHY,
                found_at=check.stage,
            )
            gathered.append(late)
    return gathered


def _run(threads: Sequence[threading.Thread], timeout: float) -> bool:
    """Runs the threads for up to `timeout` seconds. Returns whether the host starved them."""
    end = time.monotonic() + timeout
    deadline = Deadline(timeout, 0, time.monotonic, lambda: read_threads([os.getpid()]))
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive() and (remaining := end - time.monotonic()) > 0:
            thread.join(min(remaining, deadline.interval))
            if thread.is_alive():
                deadline.check()
    return deadline.is_starved


def _host_busy(check: Check) -> Problem:
    seen = f"{check.subject} could not be checked, since the host is short of CPU time or memory"
    why = "This says nothing about the GPUs or the driver."
    fix = "systemd-run --scope --slice=gpunode.slice gpunode doctor --timeout 120"
    return Problem(
        problem_ids.DOCTOR_HOST_BUSY, Severity.UNCHECKED, seen, fix, why=why, found_at=check.stage
    )


def _collect(check: Check, results: list[Fact | Problem]) -> None:
    try:
        for result in check.run():
            results.append(result)
    except (WorkerStarvedError, ProgramStarvedError):
        results.append(_host_busy(check))
    except Exception as error:  # A broken host is the usual case, and costs only this check.
        seen = f"{check.subject} could not be checked: {describe(error)}"
        fix = "sudo gpunode doctor" if os.geteuid() else "Mend that, and run gpunode doctor again."
        results.append(
            Problem(
                problem_ids.DOCTOR_FAILED,
                Severity.UNCHECKED,
                seen,
                fix,
                why=WHY,
                found_at=check.stage,
            )
        )
