import sys

import pytest

from helpers.node import Node
from helpers.tools import need
from lab.cluster import Cluster
from lab.support import PROJECT, run


@pytest.fixture(scope="session")
def dist():
    """The directory with the .deb and gpunode.pyz, built only if they are out of date."""
    need("dpkg-buildpackage", "dh_python3")
    run(PROJECT / "packaging/build-deb.sh", sys.executable, timeout=170)
    return PROJECT / "dist"


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    need("micromamba")
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        yield cluster, cluster.start()
    finally:
        cluster.stop()


@pytest.fixture
def node(root, control_plane):
    return Node(root, *control_plane)
