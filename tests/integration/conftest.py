import sys

import pytest

from helpers.fleet import Fleet
from helpers.node import Node, running_cluster
from helpers.tools import need
from lab.support import PROJECT, run


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks a test as slow if a fresh clone must first download Kubernetes or build the package."""
    for item in items:
        if {"control_plane", "dist"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def dist():
    """The directory with the .deb and gpunode.pyz, built only if they are out of date."""
    need("dpkg-buildpackage", "dh_python3")
    run(PROJECT / "packaging/build-deb.sh", sys.executable, timeout=170)
    return PROJECT / "dist"


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """One API server without controllers, and its certificate authority, for all tests."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def fleet(control_plane):
    """The cluster, without the Nodes and pods of earlier tests."""
    fleet = Fleet(control_plane[0])
    fleet.clear()
    return fleet


@pytest.fixture
def node(root, control_plane):
    return Node(root, *control_plane)
