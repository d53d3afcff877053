"""Logging: to the journal with fields where there is one, otherwise to standard error."""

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
    # Libraries stay at warnings whatever our own level: at debug they log request headers.
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[handler])


def set_log_level(level: str) -> None:
    logging.getLogger("gpunode").setLevel(level.upper())


async def log_problems(statuses: StatusStore) -> None:
    """Each problem once when it appears and once when it ends, however often it is retried."""
    known: tuple[Problem, ...] = ()
    while True:
        current = (await statuses.until(partial(_has_other_problems, known))).problems
        # One that only gave way to another of its area, such as `kubelet.`, is not resolved.
        troubled = tuple(f"{each.id.partition('.')[0]}." for each in current)
        for problem_id in {each.id for each in known if not each.id.startswith(troubled)}:
            log.info("resolved: %s", problem_id, extra={"GPUNODE_PROBLEM": problem_id})
        for problem in current:
            if problem not in known:
                level = logging.ERROR if problem.severity is Severity.FAULT else logging.WARNING
                fields = {"GPUNODE_PROBLEM": problem.id}
                log.log(level, "%s. %s", problem.seen, problem.fix, extra=fields)
        known = current


async def log_events(statuses: StatusStore) -> None:
    """The history's new lines, but for faults and warnings, which are logged as problems."""
    logged = max((each.number for each in statuses.value.snapshot.history), default=0)
    while True:
        history = (await statuses.until(partial(_has_lines_after, logged))).snapshot.history
        news = [each for each in history if each.number > logged and each.kind not in PROBLEM_KINDS]
        for each in news[-MAX_EVENTS_AT_ONCE:]:
            fields = {"GPUNODE_EVENT": each.code, "GPUNODE_GPU": each.gpu_id or ""}
            place = each.pci_address or each.gpu_id or "host"
            log.info("%s: %s: %s", place, each.code, each.text, extra=fields)
        logged = history[-1].number


def _has_lines_after(number: int, status: Status) -> bool:
    return any(each.number > number for each in status.snapshot.history[-1:])


def _has_other_problems(known: tuple[Problem, ...], status: Status) -> bool:
    return status.problems != known


def _stderr_is_journal() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
