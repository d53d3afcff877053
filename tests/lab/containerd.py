"""The three series of containerd that Debian packages."""

from lab.debian import unpacked

SUITES = {"1.6": "bookworm", "1.7": "trixie", "2": "sid"}


def containerd_binaries(series):
    """The directory that holds `containerd` and `ctr` of this series."""
    return unpacked("containerd", SUITES[series]) / "usr/bin"
