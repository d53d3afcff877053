"""Fixtures for all unit tests."""

import pytest

from gpunode.config.settings import load_config
from gpunode.util.root import Root


@pytest.fixture
def load(tmp_path):
    """Returns a function that saves text or bytes as config.yaml, and loads that file."""

    def load(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(Root(tmp_path), path)

    return load
