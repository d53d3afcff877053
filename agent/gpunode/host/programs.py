"""Runs the host's programs, never through a shell and always with a deadline."""

import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpunode.util.deadline import Deadline
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.processes import inherited_environment
from gpunode.util.root import Root
from gpunode.util.threads import read_threads

DIRECTORIES = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
TIMEOUT = 60


class ProgramError(GpunodeError):
    """A program is missing, failed, or did not finish in time."""


class ProgramStarvedError(ProgramError):
    """The host gave the program too little CPU time or memory to answer."""


def find(root: Root, program: str) -> str | None:
    """Returns the host path of a program given by name or absolute path. PATH is not used."""
    paths = (
        [program]
        if program.startswith("/")
        else [f"{directory}/{program}" for directory in DIRECTORIES]
    )
    return next((path for path in paths if _is_executable(root.path(path))), None)


def run(
    root: Root,
    program: str,
    *arguments: str | Path,
    timeout: float = TIMEOUT,
    check: bool = True,
    environment: Mapping[str, str] | None = None,
    stdin: str = "",
    max_delay: float = 0,
    servers: Sequence[int] = (),
) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end, or kills it after `timeout` seconds.

    Time in which a busy host holds up the program, or the processes in `servers` that it talks to,
    extends that by up to `max_delay` seconds.
    """
    path = find(root, program)
    if path is None:
        raise ProgramError(f"{program} is not installed")
    try:
        process = subprocess.Popen(
            [root.path(path), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            # Output is parsed, so it must not be translated.
            env={
                **inherited_environment(),
                "LC_ALL": "C.UTF-8",
                "LANGUAGE": "",
                **(environment or {}),
            },
        )
    except OSError as error:
        raise ProgramError(f"{program} cannot be run: {describe(error)}") from None
    pids = [process.pid, *servers]
    deadline = Deadline(timeout, max_delay, time.monotonic, lambda: read_threads(pids))
    done = _finish(process, stdin, deadline)
    if done is None and deadline.is_starved:
        raise ProgramStarvedError(f"the host is too busy, and {program} got no CPU time to answer")
    if done is None:
        raise ProgramError(f"{program} gave no answer in {timeout:g} s")
    if check and done.returncode:
        message = " ".join((done.stderr or done.stdout).split())[-1000:]
        raise ProgramError(message or f"{program} ended with exit status {done.returncode}")
    return done


def _finish(
    process: "subprocess.Popen[str]", stdin: str, deadline: Deadline
) -> subprocess.CompletedProcess[str] | None:
    """Returns the outcome of a process, or None if it had to be killed."""
    assert process.stdin is not None
    with process:
        try:
            # Input given to `communicate` is lost if its first time-out comes before it is sent.
            process.stdin.write(stdin)
            while not deadline.has_passed:
                try:
                    output = process.communicate(timeout=deadline.interval)
                    return subprocess.CompletedProcess(process.args, process.returncode, *output)
                except subprocess.TimeoutExpired:
                    deadline.check()
            return None
        finally:
            process.kill()


def _is_executable(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()
