"""What dpkg has installed, and how its versions are spelled."""

import re
from dataclasses import dataclass

from gpunode.host import programs
from gpunode.util.root import Root

ABSENT = ("not-installed", "config-files")


@dataclass(frozen=True)
class Installed:
    """Packages go by apt's names, in which only a foreign one has its architecture: `libc6:i386`.

    One that was unpacked but never configured counts, since its files are in place.
    """

    versions: dict[str, str]
    held: frozenset[str]


def read_installed(root: Root) -> Installed:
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
        if status not in ABSENT:
            versions[name] = version
        if selection == "hold":
            held.add(name)
    return Installed(versions, frozenset(held))


def upstream(version: str) -> str:
    """The version that the program itself reports: no epoch, and no packaging revision."""
    return re.sub(r"^\d+:|-[^-]*$", "", version)


def matches(version: str, wanted: str) -> bool:
    """Whether `wanted` is this version, or whole numbers at its start: 550.9 is not 550.90."""
    return version == wanted or f"{upstream(version)}.".startswith(f"{wanted}.")
