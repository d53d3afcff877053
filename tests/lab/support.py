"""What every part of the lab needs: places, commands, deadlines and processes."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpunode"


class LabError(Exception):
    pass


def progress(message):
    print(f"lab: {message}", file=sys.stderr, flush=True)


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        raise LabError(f"not installed: {', '.join(missing)} (see docs/internals/development.md)")


def run(*command, timeout=120, check=True, **options):
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options
    )
    if check and done.returncode:
        output = (done.stdout + done.stderr)[-6000:]
        raise LabError(f"{' '.join(done.args)} exited with {done.returncode}:\n{output}")
    return done


def cached(name, create):
    """Returns the directory `name` in the cache, which `create(directory)` makes the first time.

    The lab and the test workers run side by side, so one of them downloads and the others wait.
    """
    directory, complete = CACHE / name, CACHE / f"{name}.complete"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        wait_for(f"another process to fetch {name}", lambda: _try_lock(lock), 1200, interval=0.2)
        if not (complete.exists() and directory.exists()):
            progress(f"fetching {name}")
            complete.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            create(directory)
            complete.touch()
    return directory


def _try_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for(what, probe, timeout=30, interval=0.02):
    """Return the first true result of `probe`."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def start_time(pid):
    """When a live process started, which tells it from a later one with the same ID."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    # The main thread can be a zombie while the others still hold the process's ports and files.
    threads, started = fields[16], fields[18]
    return None if state == "Z" and int(threads) <= 1 else started


class Daemons:
    """Processes that outlive their starter, recorded in a directory so that it can end them."""

    def __init__(self, directory):
        self.directory = directory

    def start(self, name, *command):
        (self.directory / f"{name}.command").write_text(json.dumps(list(map(str, command))))
        self.start_again(name)

    def start_again(self, name):
        """Starts a stopped process with the command line that it had before."""
        with (self.directory / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                json.loads((self.directory / f"{name}.command").read_text()),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (self.directory / f"{name}.pid").write_text(f"{process.pid} {start_time(process.pid)}")

    def check(self):
        """Fail at once, with its log, if a process has died."""
        for record in self.directory.glob("*.pid"):
            if not self._live_pid(record):
                log = record.with_suffix(".log").read_text(errors="replace")
                raise LabError(f"{record.stem} has ended:\n{log[-3000:]}")

    def stop(self, name):
        record = self.directory / f"{name}.pid"
        if pid := self._live_pid(record):
            os.killpg(pid, signal.SIGKILL)
            wait_for(f"{name} to end", lambda: not self._live_pid(record))
        record.unlink()

    def stop_all(self):
        for record in self.directory.glob("*.pid"):
            self.stop(record.stem)

    @staticmethod
    def _live_pid(record):
        pid, started = record.read_text().split()
        return int(pid) if start_time(pid) == started else None
