import os

import pytest

from gpunode.util.errors import describe
from gpunode.util.root import Root


def test_a_device_node_that_cannot_be_created_is_named_in_the_error(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        Root(tmp_path).make_device("/dev/kfd", os.makedev(124, 0))

    assert describe(caught.value) == f"{tmp_path}/dev/kfd: No such file or directory"
