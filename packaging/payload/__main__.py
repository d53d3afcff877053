"""Runs gpunode from this archive, on a host with nothing but Python, and leaves nothing behind.

    python3 gpunode.pyz doctor
    python3 gpunode.pyz --request BASE64

The second form is for the roles. Its JSON has the `arguments`, and the `files` that they name.
The reply is one line of JSON, with the command's `report` and its `error`.
"""

from __future__ import annotations

import base64
import json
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
    with zipfile.ZipFile(ARCHIVE) as archive:
        ours = [name for name in archive.namelist() if name.startswith("gpunode/")]
        # The same code, where it is installed, has been compiled and starts much sooner.
        if all(is_installed(archive, name) for name in ours):
            places = [INSTALLED, ARCHIVE]
        else:
            # Our own package reads data files. The libraries are imported from the archive.
            archive.extractall(scratch / "code", ours)
            places = [scratch / "code", ARCHIVE]
    return [sys.executable, "-ISB", "-c", START.format([str(place) for place in places])]


def is_installed(archive: zipfile.ZipFile, name: str) -> bool:
    path = INSTALLED / name
    return path.is_file() and path.read_bytes() == archive.read(name)


def answer(encoded: str, scratch: Path) -> None:
    # A lost ssh connection must not stop apt or a rollback halfway.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request = json.loads(base64.b64decode(encoded))
    for name, content in request["files"].items():
        (scratch / name).write_bytes(base64.b64decode(content))
    done = subprocess.run(
        [*command(scratch), *map(str, request["arguments"])],
        cwd=scratch,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
    )
    report = json.loads(done.stdout) if done.stdout else None
    print(json.dumps({"report": report, "error": done.stderr.decode(errors="replace").strip()}))


def run(words: list[str]) -> int:
    """Returns the command's exit status. A signal is passed on, so that both of us clean up."""
    with subprocess.Popen(words) as process:
        # A terminal sends Ctrl-C to the command too, and a second one would cut its clean-up short.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _frame: process.send_signal(received))
        status = process.wait()
    return status if status >= 0 else 128 - status


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036 (this file is how an older one gets told)
        sys.exit(f"gpunode needs Python 3.10 or newer, and this is {sys.version.split()[0]}")
    with tempfile.TemporaryDirectory(prefix="gpunode-") as scratch:
        if arguments[:1] == ["--request"]:
            answer(arguments[1], Path(scratch))
            return 0
        return run([*command(Path(scratch)), *arguments])


sys.exit(main(sys.argv[1:]))
