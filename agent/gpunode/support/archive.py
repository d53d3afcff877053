"""Collects the files of a support bundle in parallel, and packs them without secrets."""

import asyncio
import contextlib
import io
import json
import os
import re
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from gpunode import __version__
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.tasks import in_thread
from gpunode.util.text import timestamp

FORMAT = 1
MAX_CHARACTERS = 16 * 1024 * 1024
# No step reads a credential, but an error message or a log may quote one.
SECRETS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*(-----END [A-Z ]*-----)?"
    r"|(?<=://)[^\s/@\"]{1,256}(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]+"
    r"|\beyJ[\w-]+\.[\w-]+\.[\w-]+"
)

# For each file of the bundle, a function that returns its text.
Steps = Mapping[str, Callable[[], str]]


@contextlib.contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """Opens a new file that only its owner may read, and deletes it if the block fails."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            yield file
            file.flush()
        except BaseException:
            path.unlink()
            raise


def write(
    file: BinaryIO, directory: str, steps: Steps, skipped: Mapping[str, str], timeout: float
) -> dict[str, str]:
    """Runs the steps and writes the archive. Returns the reason for each file that is left out."""
    outcomes = dict(zip(steps, asyncio.run(_run(steps, timeout)), strict=True))
    files = {name: text for name, text in outcomes.items() if isinstance(text, str)}
    failed = {name: error for name, error in outcomes.items() if not isinstance(error, str)}
    omissions = {**skipped, **{name: _redacted(describe(error)) for name, error in failed.items()}}
    manifest = {
        "format": FORMAT,
        "gpunode": __version__,
        "time": timestamp(time.time()),
        "files": sorted(files),
        "omissions": omissions,
    }
    files["manifest.json"] = as_json(lambda: manifest)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, text in sorted(files.items()):
            data = _redacted(text)[-MAX_CHARACTERS:].encode(errors="replace")
            member = tarfile.TarInfo(f"{directory}/{name}")
            member.size, member.mtime = len(data), int(time.time())
            archive.addfile(member, io.BytesIO(data))
    return omissions


def as_json(answer: Callable[[], object]) -> str:
    """Calls the function, and returns its result as the text of a JSON file."""
    return json.dumps(answer(), indent=2) + "\n"


async def _run(steps: Steps, timeout: float) -> list[str | BaseException]:
    attempts = (Clock().within(timeout, in_thread(step)) for step in steps.values())
    return await asyncio.gather(*attempts, return_exceptions=True)


def _redacted(text: str) -> str:
    return SECRETS.sub("[removed]", text)
