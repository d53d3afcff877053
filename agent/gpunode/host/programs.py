"""The host's own programs: found under the root, never through a shell, always with a deadline."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from gpunode.base.errors import GpunodeError, describe
from gpunode.base.root import Root

DIRECTORIES = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
TIMEOUT = 60


class ProgramError(GpunodeError):
    pass


def find(root: Root, program: str) -> str | None:
    """The host path of a program given by name or by absolute path. The caller's PATH is unused."""
    places = [program] if program.startswith("/") else [f"{each}/{program}" for each in DIRECTORIES]
    return next((place for place in places if _is_executable(root.path(place))), None)


def inherited_environment() -> dict[str, str]:
    """systemd's tools report to its socket for notifications, and it warns of each such child."""
    return {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}


def run(
    root: Root,
    program: str,
    *arguments: str | Path,
    timeout: float = TIMEOUT,
    check: bool = True,
    environment: Mapping[str, str] | None = None,
    stdin: str = "",
) -> subprocess.CompletedProcess[str]:
    place = find(root, program)
    if place is None:
        raise ProgramError(f"{program} is not installed")
    try:
        done = subprocess.run(
            [root.path(place), *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            # Output is parsed, so it must not be translated.
            env={
                **inherited_environment(),
                "LC_ALL": "C.UTF-8",
                "LANGUAGE": "",
                **(environment or {}),
            },
        )
    except subprocess.TimeoutExpired:
        raise ProgramError(f"{program} gave no answer in {timeout:g} s") from None
    except OSError as error:
        raise ProgramError(f"{program} cannot be run: {describe(error)}") from None
    if check and done.returncode:
        said = " ".join((done.stderr or done.stdout).split())[-1000:]
        raise ProgramError(said or f"{program} ended with exit status {done.returncode}")
    return done


def _is_executable(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()
