"""Builds gpunode.pyz from the built package's files and the pure-Python part of PyYAML."""

import importlib.metadata
import shutil
import sys
import tempfile
import zipapp
from pathlib import Path

import yaml

UNWANTED = shutil.ignore_patterns("__pycache__", "*.so")


def build(package_tree: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "payload")
        shutil.copytree(package_tree / "usr/lib/gpunode", tree, ignore=UNWANTED)
        shutil.copytree(package_tree / "usr/share/doc/gpunode/licences", tree / "licences")
        shutil.copytree(Path(yaml.__file__).parent, tree / "yaml", ignore=UNWANTED)
        shutil.copy(Path(__file__).with_name("cyaml.py"), tree / "yaml")
        [licence] = (f for f in importlib.metadata.files("pyyaml") or () if f.name == "LICENSE")
        (tree / "licences/pyyaml").write_bytes(licence.read_binary())
        shutil.copy(Path(__file__).with_name("__main__.py"), tree)
        zipapp.create_archive(tree, target, "/usr/bin/python3 -I", compressed=True)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
