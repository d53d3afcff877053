"""A control plane with Kubernetes's controllers, for the test files that import it."""

import pytest

from helpers.node import running_cluster


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """A cluster for one file alone, because controllers would act on the other tests' objects."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as (cluster, authority):
        cluster.start_controllers()
        yield cluster, authority
