"""Unpacks pure-Python wheels into one directory, and their licences into another."""

import re
import sys
import zipfile
from pathlib import Path

LICENCE = re.compile(r"\.dist-info/(licenses/.+|(LICEN[CS]E|COPYING|NOTICE|AUTHORS)[^/]*)(?<!/)$")


def unpack(wheel: Path, library: Path, licences: Path) -> None:
    name, version = wheel.name.split("-")[:2]
    with zipfile.ZipFile(wheel) as archive:
        members = archive.namelist()
        texts = {
            Path(member).name: archive.read(member) for member in members if LICENCE.search(member)
        }
        code = [member for member in members if not re.search(r"\.(dist-info|data)/", member)]
        if name == "nvidia_ml_py":
            # This wheel has its licence at the top of the module, and not in a file of its own. The
            # example that it also contains is left out.
            texts["LICENSE"] = archive.read("pynvml.py").partition(b"\n\n")[0] + b"\n"
            code = ["pynvml.py"]
        # Some libraries look their own version up in METADATA.
        metadata = [member for member in members if member.endswith(".dist-info/METADATA")]
        archive.extractall(library, code + metadata)

    if not texts:
        sys.exit(f"{wheel.name} has no licence file, so it cannot be shipped")
    directory = licences / f"{name}-{version}"
    directory.mkdir(parents=True)
    for file_name, text in texts.items():
        (directory / file_name).write_bytes(text)


if __name__ == "__main__":
    wheels, library, licences = map(Path, sys.argv[1:])
    for path in sorted(wheels.glob("*.whl")):
        unpack(path, library, licences)
