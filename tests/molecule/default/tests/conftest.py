"""These tests share the VM that site.yml has set up, and run in the order of their files."""

import pytest

from lab.node import Node


@pytest.fixture
def node():
    node = Node()
    yield node
    node.delete_pods()
