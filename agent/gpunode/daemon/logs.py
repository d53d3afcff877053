"""Logging: to the systemd journal with structured fields, or otherwise to standard error."""

import contextlib
import logging
import os
import sys
from functools import partial

from gpunode.model import EventKind, Problem, Severity, Status
from gpunode.util.status_store import StatusStore

log = logging.getLogger(__name__)

PROBLEM_KINDS = (EventKind.FAULT, EventKind.WARNING)
MAX_EVENTS_AT_ONCE = 16


def start_logging() -> None:
    handler: logging.Handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    if _stderr_is_journal():
        with contextlib.suppress(ImportError):
            from systemd.journal import JournalHandler

            handler = JournalHandler(SYSLOG_IDENTIFIER="gpunode")
    # Libraries log only warnings, whatever our own level, because at the debug level they would log
    # request headers.
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[handler])


def set_log_level(level: str) -> None:
    logging.getLogger("gpunode").setLevel(level.upper())


async def log_problems(statuses: StatusStore) -> None:
    """Logs each problem when it appears and when it is resolved, but not at every retry."""
    known: tuple[Problem, ...] = ()
    while True:
        current = (await statuses.until(partial(_has_other_problems, known))).problems
        # A problem is not resolved if another with the same prefix, such as `kubelet.`, remains.
        prefixes = tuple(f"{problem.id.partition('.')[0]}." for problem in current)
        for problem_id in {old.id for old in known if not old.id.startswith(prefixes)}:
            log.info("resolved: %s", problem_id, extra={"GPUNODE_PROBLEM": problem_id})
        for problem in current:
            if problem not in known:
                level = logging.ERROR if problem.severity is Severity.FAULT else logging.WARNING
                fields = {"GPUNODE_PROBLEM": problem.id}
                log.log(level, "%s. %s", problem.seen, problem.fix, extra=fields)
        known = current


async def log_events(statuses: StatusStore) -> None:
    """Logs each new history event, except faults and warnings, which are logged as problems."""
    logged = max((event.number for event in statuses.value.snapshot.history), default=0)
    while True:
        history = (await statuses.until(partial(_has_events_after, logged))).snapshot.history
        new_events = [
            event for event in history if event.number > logged and event.kind not in PROBLEM_KINDS
        ]
        for event in new_events[-MAX_EVENTS_AT_ONCE:]:
            fields = {"GPUNODE_EVENT": event.code, "GPUNODE_GPU": event.gpu_id or ""}
            place = event.pci_address or event.gpu_id or "host"
            log.info("%s: %s: %s", place, event.code, event.text, extra=fields)
        logged = history[-1].number


def _has_events_after(number: int, status: Status) -> bool:
    return any(event.number > number for event in status.snapshot.history[-1:])


def _has_other_problems(known: tuple[Problem, ...], status: Status) -> bool:
    return status.problems != known


def _stderr_is_journal() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
