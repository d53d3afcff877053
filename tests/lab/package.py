"""The .deb under test."""

import sys

from lab.support import PROJECT, run

FIRST_RELEASE = "17aa4df"


def package():
    [built] = (PROJECT / "dist").glob("gpunode_*_all.deb")
    return built


def next_release(directory):
    """The package with a higher version and another default file, which is what makes dpkg ask."""
    tree, target = directory / "tree", directory / package().name.replace("_all", "+next_all")
    run("dpkg-deb", "--raw-extract", package(), tree)
    run("sed", "-i", "s/^Version: .*/&+next/", tree / "DEBIAN/control")
    run("sed", "-i", "$a # A new default.", tree / "usr/share/gpunode/config.yaml")
    run("dpkg-deb", "-Zgzip", "--root-owner-group", "--build", tree, target)
    return target


def first_release(directory):
    """The package of the first release, built from this repository's history in `directory`."""
    run("git", "-C", PROJECT, "archive", "--output", directory / "source.tar", FIRST_RELEASE)
    run("tar", "-xf", "source.tar", cwd=directory)
    run(directory / "packaging/build-deb.sh", sys.executable, timeout=600)
    [built] = (directory / "dist").glob("gpunode_*_all.deb")
    return built
