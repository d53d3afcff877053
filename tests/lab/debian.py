"""Debian's packages, fetched once with apt and unpacked, not installed."""

import contextlib
import tempfile
from pathlib import Path

from lab.image import debian_mirror
from lab.support import CACHE, progress, require, run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpacked(package, suite, component="main"):
    """The directory that holds the package's files."""
    directory = CACHE / f"{package}_{suite}"
    if not directory.exists():
        require("apt-get", "dpkg-deb")
        progress(f"fetching {package} from Debian {suite}")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            archive = download(package, f"{suite} {component}", Path(scratch))
            run("dpkg-deb", "--extract", archive, f"{scratch}/files")
            with contextlib.suppress(OSError):  # A test that runs beside us may have been first.
                Path(scratch, "files").rename(directory)
    return directory


def download(package, source, scratch):
    """apt checks the signatures, and keeps its lists apart from this machine's own."""
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(f"deb [signed-by={KEYRING}] {debian_mirror()} {source}\n")
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": scratch,
        "Acquire::Languages": "none",
    }
    apt = ["apt-get", *(f"--option={name}={value}" for name, value in settings.items())]
    run(*apt, "update", "--error-on=any", timeout=600)
    run(*apt, "download", package, cwd=scratch, timeout=600)
    return next(scratch.glob(f"{package}_*.deb"))
