"""The lease holder, a small child process of the agent that makes a starting kubelet wait.

It is a process of its own so that it lets other programs pass, and keeps to its time limit, even
while the agent is frozen. It has leases only from the end of one kubelet until the next one has
passed them. The kernel removes them when it exits, which it does when the agent exits.
"""

import contextlib
import json
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import TypedDict

from gpunode.deviceplugin.hold.lease import Lease
from gpunode.util.processes import listener_pid
from gpunode.util.worker_server import WorkerServer

# The kernel's own limit, fs.lease-break-time, is 45 s by default.
MAX_HOLD_SECONDS = 30
# Only the first opener causes a signal. Later openers and replaced files are found by polling.
POLL_INTERVAL = 0.02
# The interval while every lease is in place and no process waits.
SLOW_POLL_INTERVAL = 0.1
# These programs have kubelet built in, and may read resolvConf before they start it.
EMBEDDING_PROGRAMS = ("k3s", "kubelite")
# Such a program is taken for kubelet if it serves the pod-resources API within this time.
IDENTIFY_SECONDS = 1


class KubeletWait(TypedDict):
    """A kubelet that is being held: since when, on the monotonic clock, and at which files."""

    pid: int
    started_at: float
    paths: list[str]


class EndedHold(TypedDict):
    seconds: float
    outcome: str


class HolderState(TypedDict):
    """The holder's answer to each request."""

    wait: KubeletWait | None
    # The holds that have ended since the last answer.
    ended: list[EndedHold]
    # Whether the running kubelet has passed every file, so that no lease is needed.
    is_idle: bool
    # By path: why the file cannot be leased, if it cannot.
    errors: dict[str, str | None]


class Hold:
    """One process's wait, at one file or at several in a row."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.started_at = time.monotonic()
        self.is_kubelet = False
        # The files at which it is waiting now.
        self.paths: set[str] = set()

    def describe(self) -> KubeletWait:
        return {"pid": self.pid, "started_at": self.started_at, "paths": sorted(self.paths)}


class Holder:
    """Takes the leases, tells kubelet from other openers, and lets each of them go on."""

    def __init__(self, host_resolv_conf: str, on_hold: Callable[[], None]) -> None:
        self.lock = threading.Lock()
        self._on_hold = on_hold
        self._host_resolv_conf = host_resolv_conf
        self._pod_resources_socket = ""
        self._leases: dict[str, Lease] = {}
        self._hold: Hold | None = None
        self._ended: list[EndedHold] = []
        # The running kubelet, and the files that it has passed. They have no lease until it exits.
        self._kubelet: int | None = None
        self._passed: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return self._passed >= self._leases.keys()

    @property
    def poll_interval(self) -> float | None:
        """How long it may wait for a signal before its next step. None means without limit."""
        if self.is_idle:
            return None
        is_quiet = not self._hold and all(lease.is_taken for lease in self._leases.values())
        return SLOW_POLL_INTERVAL if is_quiet else POLL_INTERVAL

    def respond(self, line: str) -> HolderState:
        """Applies a request of the controller, and returns the state that results."""
        request = json.loads(line)
        with self.lock:
            self._pod_resources_socket = request["pod_resources_socket"]
            self._set_files(request["files"])
            pid, hold = request["kubelet"], self._hold
            if pid and (not hold or hold.pid == pid):
                self._let_pass(pid, request["passes"], "released")
            self.step()
            ended, self._ended, hold = self._ended, [], self._hold
            state: HolderState = {
                "wait": hold.describe() if hold and hold.is_kubelet else None,
                "ended": ended,
                "is_idle": self.is_idle,
                "errors": {path: lease.error for path, lease in self._leases.items()},
            }
        _wake()
        return state

    def step(self) -> None:
        """Deals with the processes that wait, and then takes each lease that is missing."""
        for lease in self._leases.values():
            if lease.has_opener():
                self._examine_openers(lease)
        if hold := self._hold:
            self._limit(hold)
        for path, lease in self._leases.items():
            is_holding = self._hold and path in self._hold.paths
            if path not in self._passed and not is_holding:
                lease.take()

    def _set_files(self, paths: list[str]) -> None:
        # That kubelet waits at a file shows that it reads the file, whatever its settings say.
        in_use = self._hold.paths if self._hold and paths else set()
        for path in self._leases.keys() - paths - in_use:
            self._release([path], "released")
            del self._leases[path]
        for path in paths:
            self._leases.setdefault(path, Lease(path, self._host_resolv_conf))

    def _examine_openers(self, lease: Lease) -> None:
        pids, hold = lease.waiting_pids(), self._hold
        if hold and lease.path in hold.paths:
            # A lease cannot let one process pass and keep another waiting.
            if pids - {hold.pid} and hold.is_kubelet:
                self._let_pass(hold.pid, [lease.path], "interrupted")
            elif pids - {hold.pid}:
                self._release([lease.path], "interrupted")
        elif len(pids) == 1 and (hold.pid in pids if hold else self._may_be_kubelet(min(pids))):
            self._hold = hold or Hold(min(pids))
            self._hold.paths.add(lease.path)
        else:
            lease.release()

    def _limit(self, hold: Hold) -> None:
        """Ends the hold if its process is not kubelet, has exited, or has waited long enough."""
        waited = time.monotonic() - hold.started_at
        if not hold.is_kubelet and self._is_kubelet(hold.pid):
            hold.is_kubelet = True
            self._on_hold()
        if not _program_name(hold.pid) or (not hold.is_kubelet and waited >= IDENTIFY_SECONDS):
            self._release([*hold.paths], "interrupted")
        elif waited >= MAX_HOLD_SECONDS:
            self._let_pass(hold.pid, [*self._leases], "timed_out")

    def _may_be_kubelet(self, pid: int) -> bool:
        return self._is_kubelet(pid) or _program_name(pid).startswith(EMBEDDING_PROGRAMS)

    def _is_kubelet(self, pid: int) -> bool:
        # Any user can give a program kubelet's name, and kubelet runs as root.
        is_named = _program_name(pid) == "kubelet" and _owner(pid) == os.geteuid()
        return is_named or listener_pid(self._pod_resources_socket) == pid

    def _let_pass(self, pid: int, paths: list[str], outcome: str) -> None:
        """Releases these files, and leaves them without a lease until this kubelet has exited."""
        if pid != self._kubelet:
            try:
                process = os.pidfd_open(pid)
            except ProcessLookupError:
                return
            self._kubelet, self._passed = pid, set()
            threading.Thread(target=self._await_exit, args=(pid, process), daemon=True).start()
        self._passed.update(paths)
        self._release(paths, outcome)

    def _release(self, paths: list[str], outcome: str) -> None:
        for path in self._leases.keys() & paths:
            self._leases[path].release()
        if hold := self._hold:
            hold.paths.difference_update(paths)
            if not hold.paths:
                self._hold = None
            if not hold.paths and hold.is_kubelet:
                seconds = time.monotonic() - hold.started_at
                self._ended.append({"seconds": seconds, "outcome": outcome})

    def _await_exit(self, pid: int, process: int) -> None:
        select.select([process], [], [])
        os.close(process)
        with self.lock:
            if self._kubelet == pid:
                self._kubelet, self._passed = None, set()
        _wake()


def _program_name(pid: int) -> str:
    """Returns the name of a process's program, or "" if the process is gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:  # noqa: PTH123
        return os.fsdecode(file.read()).strip()
    return ""


def _owner(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid  # noqa: PTH116
    return None


def _wake() -> None:
    os.kill(os.getpid(), signal.SIGIO)


def _watch_leases(holder: Holder) -> None:
    try:
        while True:
            with holder.lock:
                holder.step()
                interval = holder.poll_interval
            if interval:
                signal.sigtimedwait([signal.SIGIO], interval)
            else:
                signal.sigwait([signal.SIGIO])
    except BaseException:
        traceback.print_exc()
    # Without this thread nothing would end a hold, so the process exits and its leases go with it.
    os._exit(1)


def main(host_resolv_conf: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    server = WorkerServer()
    holder = Holder(host_resolv_conf, on_hold=lambda: server.notify("held"))
    threading.Thread(target=_watch_leases, args=(holder,), daemon=True).start()
    server.serve(holder.respond)
