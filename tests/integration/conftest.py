import pytest

from helpers.node import Node
from helpers.tools import need
from lab.cluster import Cluster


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
