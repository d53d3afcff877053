"""Debian's containerd packages, fetched once with apt and unpacked, not installed."""

import tempfile
from pathlib import Path

from lab.image import debian_mirror
from lab.support import CACHE, progress, require, run

SUITES = {"1.6": "bookworm", "1.7": "trixie", "2": "sid"}
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def containerd_binaries(series):
    """The directory that holds `containerd` and `ctr` of this series."""
    suite = SUITES[series]
    directory = CACHE / f"containerd-{suite}"
    if not directory.exists():
        require("apt-get", "dpkg-deb")
        progress(f"fetching containerd from Debian {suite}")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            package = download(suite, Path(scratch))
            run("dpkg-deb", "--extract", package, f"{scratch}/files")
            Path(scratch, "files/usr/bin").rename(directory)
    return directory


def download(suite, scratch):
    """apt checks the signatures, and keeps its lists apart from this machine's own."""
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(
        f"deb [signed-by={KEYRING}] {debian_mirror()} {suite} main\n"
    )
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
    run(*apt, "download", "containerd", cwd=scratch, timeout=600)
    return next(scratch.glob("containerd_*.deb"))
