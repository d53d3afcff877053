"""Runs the checks in parallel, and stops waiting for them at the deadline."""

import os
import threading
import time
from collections.abc import Sequence

from gpunode.host.programs import ProgramStarvedError
from gpunode.model import Check, Fact, Problem, ProblemId, Severity, problem_ids
from gpunode.util.deadline import Deadline
from gpunode.util.errors import describe
from gpunode.util.threads import read_threads
from gpunode.util.worker_client import WorkerStarvedError

WHY = "What could not be checked may be broken."


def run_checks(checks: Sequence[Check], timeout: float) -> list[Fact | Problem]:
    """Returns the results of all checks, with a problem for each one that failed or timed out."""
    results: list[list[Fact | Problem]] = [[] for _ in checks]
    # These are daemon threads, since a stuck one cannot be cancelled and must not delay the exit.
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
            gathered.append(_unchecked(check, problem_ids.DOCTOR_TIMED_OUT, seen, fix))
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
    return _unchecked(check, problem_ids.DOCTOR_HOST_BUSY, seen, fix, why)


def _unchecked(check: Check, problem_id: ProblemId, seen: str, fix: str, why: str = WHY) -> Problem:
    return Problem(problem_id, Severity.UNCHECKED, seen, fix, why, found_at=check.stage)


def _collect(check: Check, results: list[Fact | Problem]) -> None:
    try:
        for result in check.run():
            results.append(result)
    except (WorkerStarvedError, ProgramStarvedError):
        results.append(_host_busy(check))
    except Exception as error:
        # The doctor often runs on a broken host, where one failure must not stop the other checks.
        seen = f"{check.subject} could not be checked: {describe(error)}"
        fix = "sudo gpunode doctor" if os.geteuid() else "Fix that, and run gpunode doctor again."
        results.append(_unchecked(check, problem_ids.DOCTOR_FAILED, seen, fix))
