"""Runs gpunode from this archive, on a host with nothing but Python, and leaves nothing behind.

For example: python3 gpunode.pyz doctor
"""

from __future__ import annotations

import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ARCHIVE = Path(__file__).parent.resolve()
INSTALLED = Path("/usr/lib/gpunode")
START = "import sys; sys.path += {!r}; from gpunode.cli.main import main; main()"


def command(scratch: Path) -> list[str]:
    """Returns the command line that starts gpunode, which it may unpack in `scratch`."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        ours = [name for name in archive.namelist() if name.startswith("gpunode/")]
        # If the same code is installed, that copy has been compiled and starts much sooner.
        if all(is_installed(archive, name) for name in ours):
            places = [INSTALLED, ARCHIVE]
        else:
            # Our package is unpacked because it reads data files. The libraries stay zipped.
            archive.extractall(scratch / "code", ours)
            places = [scratch / "code", ARCHIVE]
    return [sys.executable, "-ISB", "-c", START.format([str(place) for place in places])]


def is_installed(archive: zipfile.ZipFile, name: str) -> bool:
    path = INSTALLED / name
    return path.is_file() and path.read_bytes() == archive.read(name)


def run(command_line: list[str]) -> int:
    """Runs the command and returns its exit status. It passes signals on, so that both clean up."""
    with subprocess.Popen(command_line) as process:
        # A terminal sends Ctrl-C to the command too, and a second one would cut its clean-up short.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _frame: process.send_signal(received))
        status = process.wait()
    return status if status >= 0 else 128 - status


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036 (an older Python must get this message)
        sys.exit(f"gpunode needs Python 3.10 or newer, and this is {sys.version.split()[0]}")
    with tempfile.TemporaryDirectory(prefix="gpunode-") as scratch:
        return run([*command(Path(scratch)), *arguments])


sys.exit(main(sys.argv[1:]))
