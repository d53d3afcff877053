"""Debian's packages, fetched once with apt and unpacked, not installed."""

import tempfile
from pathlib import Path

from lab.image import debian_mirror
from lab.support import CACHE, cached, require, run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpacked(package, suite, component="main"):
    """The directory that holds the package's files."""

    def unpack(directory):
        require("apt-get", "dpkg-deb")
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            archive = download(package, f"{suite} {component}", Path(scratch))
            run("dpkg-deb", "--extract", archive, directory)

    return cached(f"{package}_{suite}", unpack)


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
