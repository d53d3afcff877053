"""Reads which packages dpkg has installed, and interprets Debian version numbers."""

import re
from dataclasses import dataclass

from gpunode.host import programs
from gpunode.util.root import Root

# A package in one of these dpkg states has none of its programs or libraries on the disk.
ABSENT_STATES = ("not-installed", "config-files")


@dataclass(frozen=True)
class InstalledPackages:
    """The version of each installed package, and the packages that have an apt hold.

    As in apt, a name includes the architecture only if that is a foreign one, as in `libc6:i386`.
    A package that was unpacked but never configured counts, since its files are in place.
    """

    versions: dict[str, str]
    held: frozenset[str]


def read_installed(root: Root) -> InstalledPackages:
    native = programs.run(root, "dpkg", "--print-architecture").stdout.strip()
    fields = ("Package", "Architecture", "Version", "db:Status-Want", "db:Status-Status")
    table = programs.run(
        root,
        "dpkg-query",
        f"--admindir={root.path('/var/lib/dpkg')}",
        "--show",
        "--showformat=" + "\t".join(f"${{{field}}}" for field in fields) + "\n",
    )
    versions, held = {}, set()
    for row in table.stdout.splitlines():
        package, architecture, version, selection, status = row.split("\t")
        name = package if architecture in (native, "all", "") else f"{package}:{architecture}"
        if status not in ABSENT_STATES:
            versions[name] = version
        if selection == "hold":
            held.add(name)
    return InstalledPackages(versions, frozenset(held))


def upstream_version(version: str) -> str:
    """Returns a package version without its epoch and Debian revision, as the program prints it."""
    return re.sub(r"^\d+:|-[^-]*$", "", version)


def version_matches(version: str, wanted: str) -> bool:
    """Returns whether `wanted` is this package version, or the start of its upstream version.

    Only whole numbers are compared, so 550.9 does not match 550.90.
    """
    return version == wanted or f"{upstream_version(version)}.".startswith(f"{wanted}.")
