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
        texts = {Path(each).name: archive.read(each) for each in members if LICENCE.search(each)}
        code = [each for each in members if not re.search(r"\.(dist-info|data)/", each)]
        if name == "nvidia_ml_py":
            # It has no licence file: the licence heads the module. Its example is of no use here.
            texts["LICENSE"] = archive.read("pynvml.py").partition(b"\n\n")[0] + b"\n"
            code = ["pynvml.py"]
        # Some libraries look their own version up in METADATA.
        metadata = [each for each in members if each.endswith(".dist-info/METADATA")]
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
